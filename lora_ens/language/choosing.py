"""Answering from fixed choices."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from lora_ens.config import AnswerSettings
from lora_ens.errors import LoraEnsError, listed
from lora_ens.examples import Example, grouped
from lora_ens.matching import Same, is_right
from lora_ens.prediction import Prediction
from lora_ens.uncertainty import Evidence, measure_all

logger = logging.getLogger(__name__)

Scored = tuple[Prediction, Evidence]


def choices_for(
    examples: Sequence[Example], wish: Any, saved: list[str] | None, same: Same
) -> list[str] | None:
    """The choices that an ensemble has after training on these examples."""
    if isinstance(wish, str) and wish == "auto":
        wish = sorted({*(saved or ()), *(example.answers[0].strip() for example in examples)})
        for alike in grouped(wish, str.casefold):
            if len(alike) > 1:
                logger.warning("%s differ only in case, and will be separate choices.", listed(alike))
    choices = saved if wish is None else AnswerSettings(choices=wish).choices or None
    for number, example in enumerate(examples if choices else (), 1):
        if not is_right(same, example.answers[0], choices or ()):
            raise LoraEnsError(
                f"Example {number}'s answer {example.answers[0]!r} is not among the choices. "
                "Correct it, or set choices to auto to add it."
            )
    return choices


def among(choices: Sequence[str], scored: Sequence[Scored]) -> Prediction:
    """Each member's probabilities are normalised over the choices, then averaged. The likeliest wins."""
    by_member = softmax([evidence.answer_logprobs for _, evidence in scored], axis=0).T
    picks, mean = by_member.argmax(axis=1), by_member.mean(axis=0)

    def record(choice: int, evidence: Evidence, shares: np.ndarray) -> Prediction:
        measures, by_token = measure_all(evidence)
        return replace(
            scored[choice][0],
            answer=choices[choice],
            token_logprobs=evidence.logprobs,
            measures=measures,
            token_measures=by_token,
            choices=dict(zip(choices, shares.tolist())),
        )

    drafts = [record(pick, scored[pick][1].of_member(n), by_member[n]) for n, pick in enumerate(picks)]
    best = int(mean.argmax())
    chosen = record(best, replace(scored[best][1], votes=float(np.mean(picks == best))), mean)
    return replace(chosen, drafts=drafts)
