"""Answering from fixed choices."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax, softmax

from lora_ens.examples import grouped
from lora_ens.language.tree import Tokens
from lora_ens.prediction import Prediction
from lora_ens.uncertainty import Array, Evidence


def _by_branches(answers: Sequence[Tokens], scored: Sequence[Evidence]) -> Array:
    """[choices, members] log-probabilities under constrained decoding.

    Each token competes only with those that other choices have at its place, so a token that is the only
    way on costs nothing, and a long choice is no less likely than a short one.
    """
    totals, forks = np.zeros((len(answers), len(scored[0].logprobs))), [(0, list(range(len(answers))))]
    while forks:
        depth, sharing = forks.pop()
        branches = grouped(sharing, {n: answers[n][depth] for n in sharing}.get)
        for branch, own in zip(
            branches, log_softmax([scored[n].logprobs[:, depth] for n, *_ in branches], axis=0)
        ):
            totals[branch] += own
            if len(branch) > 1 and depth + 1 < len(answers[branch[0]]):
                forks.append((depth + 1, branch))
    return totals


def among(
    choices: Sequence[str],
    scored: Sequence[Evidence],
    record: Callable[[int, Evidence], Prediction],
    classes: Sequence[Tokens] | None,
) -> Prediction:
    """Each member's probabilities are normalised over the choices, then averaged. The likeliest wins.

    `classes` are the choices' tokens, if the members were trained on them.
    """
    logprobs = _by_branches(classes, scored) if classes else [evidence.answer_logprobs for evidence in scored]
    by_member = softmax(logprobs, axis=0).T
    picks, mean = by_member.argmax(axis=1), by_member.mean(axis=0)

    def picked(choice: int, evidence: Evidence, shares: np.ndarray) -> Prediction:
        return replace(
            record(choice, evidence), answer=choices[choice], choices=dict(zip(choices, shares.tolist()))
        )

    drafts = [picked(pick, scored[pick].of_member(n), by_member[n]) for n, pick in enumerate(picks)]
    best = int(mean.argmax())
    chosen = picked(best, replace(scored[best], votes=float(np.mean(picks == best))), mean)
    return replace(chosen, drafts=drafts)
