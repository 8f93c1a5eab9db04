"""Members writing answers, a token at a time. A finished answer leaves the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from lora_ens.language import head
from lora_ens.language.backbone import Backbone
from lora_ens.language.tree import Lane


@dataclass
class Draft:
    """One answer as one member writes it."""

    lane: Lane
    node: int  # whose state predicts the next token
    room: int  # the most tokens it may have
    stream: np.random.Generator
    steps: list[tuple[int, float, float]] = field(default_factory=list)  # token, log-probability, entropy


def write(backbone: Backbone, drafts: Sequence[Draft], temperature: float, read: Callable[[], None]) -> None:
    """Extend the drafts to their ends. `read` passes their lanes' unread nodes through the backbone."""
    end = backbone.tokenizer.eos_token_id
    while drafts:
        read()
        states = torch.stack([draft.lane.states[draft.node] for draft in drafts])
        steps = head.draw(backbone.head, states, temperature, [draft.stream for draft in drafts])
        unfinished = []
        for draft, step in zip(drafts, steps):
            draft.steps.append(step)
            if step[0] != end and len(draft.steps) < draft.room:
                draft.node = draft.lane.child(draft.node, step[0], wanted=True)
                unfinished.append(draft)
        drafts = unfinished
