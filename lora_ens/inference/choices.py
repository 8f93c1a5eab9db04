"""Answering from fixed choices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import log_softmax, softmax

from lora_ens.confidence import Array
from lora_ens.confidence.measures import Evidence
from lora_ens.data import grouped
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.recording import Recorder
from lora_ens.inference.runner import Runner
from lora_ens.inference.scoring import score_answers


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


def choose(
    runner: Runner, recorder: Recorder, prompts: Sequence[Prompt], choices: Sequence[str], trained: bool
) -> Iterator[dict[int, Prediction]]:
    """Score every choice after each prompt. They share the prompt's nodes, so it has one prefill."""
    answers, count = recorder.encoder.answers(choices), len(choices)
    waiting: dict[int, dict[int, Evidence]] = {}
    for evidence in score_answers(runner, [p for p in prompts for _ in choices], answers * len(prompts)):
        for index, found in evidence.items():
            waiting.setdefault(index // count, {})[index % count] = found
        for index in [index for index, own in waiting.items() if len(own) == count]:
            scored = list(map(waiting.pop(index).__getitem__, range(count)))
            yield {index: _best(choices, answers, scored, partial(recorder.record, prompts[index]), trained)}


def _best(
    choices: Sequence[str],
    answers: Sequence[Tokens],
    scored: Sequence[Evidence],
    record: Callable[[Tokens, Evidence], Prediction],
    trained: bool,
) -> Prediction:
    """Each member's probabilities are normalised over the choices, then averaged. The likeliest wins."""
    logprobs = _by_branches(answers, scored) if trained else [evidence.answer_logprobs for evidence in scored]
    by_member = softmax(logprobs, axis=0).T
    picks, mean = by_member.argmax(axis=1), by_member.mean(axis=0)

    def picked(choice: int, evidence: Evidence, shares: np.ndarray) -> Prediction:
        return replace(
            record(answers[choice], evidence),
            answer=choices[choice],
            choices=dict(zip(choices, shares.tolist())),
        )

    drafts = [picked(pick, scored[pick].of_member(n), by_member[n]) for n, pick in enumerate(picks)]
    best = int(mean.argmax())
    chosen = picked(best, replace(scored[best], votes=float(np.mean(picks == best))), mean)
    return replace(chosen, drafts=drafts)
