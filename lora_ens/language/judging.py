"""What every member makes of each token of some answers."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lora_ens.language import head
from lora_ens.language.backbone import Backbone
from lora_ens.language.template import Prompt
from lora_ens.language.tree import Tokens, Tree
from lora_ens.uncertainty import Evidence

Nodes = list[list[list[int]]]  # [answer][member][token]


class Judging:
    """A place is what precedes a token. Answers that begin alike share places, which are judged once.

    `known` holds, for each answer, the verdicts on its first tokens, if they were reached while writing.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        answers: Sequence[Tokens],
        known: Sequence[Sequence[head.Verdict]] = (),
    ) -> None:
        self.prompts, self.answers, self.known = prompts, answers, known or [()] * len(answers)
        numbers: dict[object, int] = {}
        unknown: dict[int, int] = {}  # the places that are left to judge, numbered afresh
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

    def add_to(self, trees: Sequence[Tree]) -> Nodes:
        """Each answer to its tree. What a member has already read or written adds nothing."""
        return [
            [lane.add_answer(prompt.adapted, answer) for lane in tree.lanes.values()]
            for tree, prompt, answer in zip(trees, self.prompts, self.answers)
        ]

    def states(self, trees: Sequence[Tree], nodes: Nodes) -> list[list[Tensor]]:
        """[place][member], once the trees have been read."""
        return [
            [lane.states[own[depth]] for lane, own in zip(trees[number].lanes.values(), nodes[number])]
            for number, depth in self.firsts
        ]

    def evidence(self, backbone: Backbone, *groups: list[list[Tensor]]) -> list[Evidence]:
        """From the states of each group of members."""
        found = iter(self._verdicts(backbone, groups) if self.targets else ())
        result = []
        for answer, known in zip(self.answers, self.known):
            values = np.array([*known, *islice(found, len(answer) - len(known))]).T
            members = len(values) // 2 - 1
            result.append(Evidence(values[:members], values[members:-2], values[-2], values[-1]))
        return result

    def _verdicts(self, backbone: Backbone, groups: Sequence[list[list[Tensor]]]) -> list[head.Verdict]:
        rows = [state for place in zip(*groups) for group in place for state in group]
        states = torch.stack(rows).unflatten(0, (len(self.firsts), -1))
        return head.judge(backbone.head, states, *torch.tensor(self.targets, device=states.device).T)
