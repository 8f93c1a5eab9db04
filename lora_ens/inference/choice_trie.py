"""Fixed choices as a trie, searched only where it holds probability."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from lora_ens.confidence import Array
from lora_ens.confidence.measures import Evidence
from lora_ens.data import grouped
from lora_ens.data.tokenization import Tokens, common_start
from lora_ens.engine.head import TokenScore
from lora_ens.inference.scoring import evidence_of, token_scores

TOLERANCE = 0.01  # a branch to which every member gives less is not followed


class Fork(NamedTuple):
    """Where some choices part."""

    choices: list[int]
    paths: list[Tokens]  # to the first token of each branch; none if the choices have the same tokens
    branches: list["Fork"]


def fork_of(answers: Sequence[Tokens], choices: list[int]) -> Fork:
    shared = common_start(*(answers[n] for n in choices))
    if shared == len(answers[choices[0]]):
        return Fork(choices, [], [])
    branches = grouped(choices, lambda n: answers[n][shared])
    paths = [answers[own[0]][: shared + 1] for own in branches]
    return Fork(choices, paths, [fork_of(answers, own) for own in branches])


class Search:
    """What has been scored after one prompt."""

    def __init__(self, answers: Sequence[Tokens], root: Fork, members: int) -> None:
        self.answers, self.root, self.members = answers, root, members
        self._scores: dict[Tokens, TokenScore] = {}  # of each path's last token

    def add(self, path: Tokens, evidence: Evidence) -> None:
        self._scores |= {path[:end]: own for end, own in enumerate(token_scores(evidence), 1)}

    def known(self, path: Tokens) -> list[TokenScore]:
        starts = (path[:end] for end in range(1, len(path) + 1))
        return [self._scores[own] for own in takewhile(self._scores.__contains__, starts)]

    def evidence(self, choice: int) -> Evidence:
        return evidence_of(self.known(self.answers[choice]))

    def logprobs(self) -> Array:
        """[choices, members] under constrained decoding. The choices past an unscored fork share alike.

        Each token competes only with those that other choices have at its place, so a token that is the only
        way on costs nothing, and a long choice is no less likely than a short one.
        """
        return self._walk()[0]

    def wanted(self) -> list[Tokens]:
        """The paths to score next: likely forks, then each choice that a member or their mean picks."""
        totals, unscored = self._walk()
        probabilities = np.exp(totals)
        best = probabilities.max(axis=0)
        # With very many choices, a branch below the tolerance may still hold the likeliest.
        paths = [
            path
            for fork, mass in unscored
            if (mass >= np.minimum(TOLERANCE, best)).any() or mass.mean() >= probabilities.mean(axis=1).max()
            for path in fork.paths
        ]
        picks = sorted({*probabilities.argmax(axis=0).tolist(), int(probabilities.mean(axis=1).argmax())})
        return [own for own in paths or [self.answers[n] for n in picks] if own not in self._scores]

    def _walk(self) -> tuple[Array, list[tuple[Fork, Array]]]:
        totals, unscored = np.zeros((len(self.answers), self.members)), []
        forks = [(self.root, np.zeros(self.members))]
        while forks:
            fork, logmass = forks.pop()
            if fork.paths and all(own in self._scores for own in fork.paths):
                shares = log_softmax([self._scores[own][: self.members] for own in fork.paths], axis=0)
                forks += zip(fork.branches, logmass + shares)
            else:
                totals[fork.choices] = logmass - np.log(len(fork.choices))
                unscored += [(fork, np.exp(logmass))] * bool(fork.paths)
        return totals, unscored
