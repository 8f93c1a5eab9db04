"""Members writing answers, a token at a time. A finished answer leaves the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from lora_ens.language import head
from lora_ens.language.backbone import Backbone
from lora_ens.language.forward import read_in_passes
from lora_ens.language.stack import Stack
from lora_ens.language.tree import Lane, Tree


@dataclass
class Draft:
    """One answer as one member writes it."""

    lane: Lane
    node: int  # whose state predicts the next token
    room: int  # the most tokens it may have
    stream: np.random.Generator
    steps: list[tuple[int, float, float]] = field(default_factory=list)  # token, log-probability, entropy


class CacheFull(Exception):
    """The answers ran longer than the batch was planned for."""


def write(
    backbone: Backbone,
    stack: Stack,
    trees: Sequence[Tree],
    drafts: Sequence[Draft],
    temperature: float,
    max_held: float,
) -> None:
    end = backbone.tokenizer.eos_token_id
    while drafts:
        if sum(tree.held for tree in trees) > max_held:
            raise CacheFull
        read_in_passes(backbone, stack, trees)
        states = torch.stack([draft.lane.states[draft.node] for draft in drafts])
        steps = head.draw(backbone.head, states, temperature, [draft.stream for draft in drafts])
        unfinished = []
        for draft, step in zip(drafts, steps):
            draft.steps.append(step)
            if step[0] != end and len(draft.steps) < draft.room:
                draft.node = draft.lane.child(draft.node, step[0], wanted=True)
                unfinished.append(draft)
        drafts = unfinished
