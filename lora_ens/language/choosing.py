"""Answering from fixed choices."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from lora_ens.config import AnswerSettings
from lora_ens.errors import LoraEnsError, listed
from lora_ens.examples import Example, grouped
from lora_ens.matching import Same, is_right
from lora_ens.prediction import Prediction
from lora_ens.uncertainty import Evidence

logger = logging.getLogger(__name__)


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


def among(
    choices: Sequence[str], scored: Sequence[Evidence], record: Callable[[int, Evidence], Prediction]
) -> Prediction:
    """Each member's probabilities are normalised over the choices, then averaged. The likeliest wins."""
    by_member = softmax([evidence.answer_logprobs for evidence in scored], axis=0).T
    picks, mean = by_member.argmax(axis=1), by_member.mean(axis=0)

    def picked(choice: int, evidence: Evidence, shares: np.ndarray) -> Prediction:
        return replace(
            record(choice, evidence), answer=choices[choice], choices=dict(zip(choices, shares.tolist()))
        )

    drafts = [picked(pick, scored[pick].of_member(n), by_member[n]) for n, pick in enumerate(picks)]
    best = int(mean.argmax())
    chosen = picked(best, replace(scored[best], votes=float(np.mean(picks == best))), mean)
    return replace(chosen, drafts=drafts)
