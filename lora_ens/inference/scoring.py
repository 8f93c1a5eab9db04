"""Every member's score of each token of some answers."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from lora_ens.confidence.measures import Evidence
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt
from lora_ens.engine import head
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.tree import Tree
from lora_ens.inference.runner import Runner

Nodes = list[list[list[int]]]  # [answer][member][token]


def evidence_of(scores: Sequence[head.TokenScore]) -> Evidence:
    values = np.array(scores).T
    members = len(values) // 2 - 1
    return Evidence(values[:members], values[members:-2], values[-2], values[-1])


def token_scores(own: Evidence) -> list[head.TokenScore]:
    return np.vstack([own.logprobs, own.entropies, own.total_entropy, own.cross_entropy]).T.tolist()


class Scoring:
    """A place is what precedes a token. Answers that begin alike share places, which are scored once.

    `known` holds, for each answer, the scores on its first tokens, if they were computed in decoding.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        answers: Sequence[Tokens],
        known: Sequence[Sequence[head.TokenScore]] = (),
    ) -> None:
        self.prompts, self.answers, self.known = prompts, answers, known or [()] * len(answers)
        numbers: dict[object, int] = {}
        unknown: dict[int, int] = {}  # the places that are left to score, numbered afresh
        self.firsts: list[tuple[int, int]] = []  # for each of those, an answer and a token at it
        self.targets: list[tuple[int, int]] = []  # the place and the id of each token that is left
        for number, (prompt, answer) in enumerate(zip(prompts, answers)):
            before: object = prompt
            for depth, token in enumerate(answer):
                place = numbers.setdefault(before, len(numbers))
                before = place, token
                if depth >= len(self.known[number]):
                    if place not in unknown:
                        self.firsts.append((number, depth))
                    self.targets.append((unknown.setdefault(place, len(unknown)), token))

    def on_trees(self, runner: Runner, trees: Sequence[Tree]) -> list[Evidence] | None:
        """On trees that have read the prompts, if they hold every member and have room."""
        nodes = self.add_to(trees)
        if len(trees[0].tries) < len(runner.members) or not runner.fits(set(trees)):
            return None
        runner.forward(dict.fromkeys(trees))
        return self.evidence(runner.backbone, self.states(trees, nodes))

    def afresh(self, runner: Runner) -> list[Evidence]:
        """This overwrites the cache of any earlier trees."""
        evidence = dict(chain(*map(dict.items, score_answers(runner, self.prompts, self.answers))))
        return [evidence[index] for index in range(len(self.prompts))]

    def add_to(self, trees: Sequence[Tree]) -> Nodes:
        """Each answer to its tree. What a member has already read or written adds nothing."""

        @cache
        def add(tree: Tree, prompt: Tokens, read: Tokens) -> list[list[int]]:
            return [trie.add(prompt + read, len(read) + 1) for trie in tree.tries.values()]

        return [add(tree, p.adapted, own[:-1]) for tree, p, own in zip(trees, self.prompts, self.answers)]

    def states(self, trees: Sequence[Tree], nodes: Nodes) -> list[list[Tensor]]:
        """[place][member], once the trees have been read."""
        return [
            [trie.states[own[depth]] for trie, own in zip(trees[number].tries.values(), nodes[number])]
            for number, depth in self.firsts
        ]

    def evidence(self, backbone: Backbone, *groups: list[list[Tensor]]) -> list[Evidence]:
        """From the states of each group of members."""
        found = iter(self._scores(backbone, groups) if self.targets else ())
        return [
            evidence_of([*known, *islice(found, len(answer) - len(known))])
            for answer, known in zip(self.answers, self.known)
        ]

    def _scores(self, backbone: Backbone, groups: Sequence[list[list[Tensor]]]) -> list[head.TokenScore]:
        rows = [state for place in zip(*groups) for group in place for state in group]
        states = torch.stack(rows).unflatten(0, (len(self.firsts), -1))
        return head.score(backbone.head, states, *torch.tensor(self.targets, device=states.device).T)


def score_answers(
    runner: Runner, prompts: Sequence[Prompt], answers: Sequence[Tokens]
) -> Iterator[dict[int, Evidence]]:
    """Yield each batch's evidence under its prompts' indices."""
    for batch in runner.batches(prompts, [len(answer) for answer in answers]):
        indices = [index for bundle in batch for index in bundle.indices]
        scoring, groups = Scoring([prompts[n] for n in indices], [answers[n] for n in indices]), []
        for trees in runner.trees(batch):
            own = [trees[index] for index in indices]
            nodes = scoring.add_to(own)
            runner.forward(dict.fromkeys(own))
            groups.append(scoring.states(own, nodes))
        yield dict(zip(indices, scoring.evidence(runner.backbone, *groups)))
