"""Members writing answers. A finished answer leaves the batch, and the last few run ahead on guesses."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from lora_ens.language import head
from lora_ens.language.backbone import Backbone
from lora_ens.language.guessing import guess
from lora_ens.language.tree import Lane, Tokens

# Up to this many rows, a pass spends most of its time reading the weights, so guesses cost little.
CHEAP_ROWS = 48

Step = tuple[int, float, float]  # token, log-probability, entropy


@dataclass
class Draft:
    """One answer as one member writes it."""

    lane: Lane
    nodes: list[int]  # the one whose state predicts the next token, then any guesses at what follows
    room: int  # the most tokens it may have
    stream: np.random.Generator
    source: Tokens  # the context and prompt
    steps: list[Step] = field(default_factory=list)
    _settled: int = 0  # the lane's size before the guesses

    def run_ahead(self, most: int) -> None:
        """It must be its lane's only writer, so that wrong guesses can be taken off the lane's end."""
        self._settled = len(self.lane.tokens)
        written = tuple(step[0] for step in self.steps)
        for token in guess(self.source, written, min(most, self.room - len(written) - 1)):
            self.nodes.append(self.lane.child(self.nodes[-1], token, wanted=True))

    def take(self, steps: Sequence[Step], end: int) -> bool:
        """Keep the steps, one for each node, as far as the guesses held. Return whether it goes on."""
        held = 0
        while held + 1 < len(steps) and end != steps[held][0] == self.lane.tokens[self.nodes[held + 1]]:
            held += 1
        if held + 1 < len(steps):
            self.lane.cut(max(self._settled, self.nodes[held] + 1))
        self.steps += steps[: held + 1]
        token = self.steps[-1][0]
        if going := token != end and len(self.steps) < self.room:
            self.nodes = [self.lane.child(self.nodes[held], token, wanted=True)]
        return going


def write(backbone: Backbone, drafts: Sequence[Draft], temperature: float, read: Callable[[], None]) -> None:
    """Extend the drafts to their ends. `read` passes their lanes' unread nodes through the backbone."""
    end = backbone.tokenizer.eos_token_id
    while drafts:
        # A sample would spend its random numbers on wrong guesses, and so depend on its batch.
        if not temperature and (spare := CHEAP_ROWS // len(drafts) - 1) > 0:
            writers = Counter(draft.lane for draft in drafts)
            for draft in drafts:
                if writers[draft.lane] == 1:
                    draft.run_ahead(spare)
        read()
        states = torch.stack([draft.lane.states[node] for draft in drafts for node in draft.nodes])
        streams = [draft.stream for draft in drafts]
        steps = iter(head.draw(backbone.head, states, temperature, streams))
        drafts = [draft for draft in drafts if draft.take([next(steps) for _ in draft.nodes], end)]
