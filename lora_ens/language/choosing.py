"""A prediction among fixed choices, from each choice's scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from lora_ens.prediction import Prediction
from lora_ens.uncertainty import Evidence, measure_all

Scored = tuple[Prediction, Evidence]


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
