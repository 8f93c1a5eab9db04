"""Members writing answers. A finished answer leaves the batch, and the last few run ahead on guesses."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch

from lora_ens.language import head
from lora_ens.language.backbone import Backbone
from lora_ens.language.guessing import guess
from lora_ens.language.head import Step, Verdict
from lora_ens.language.tree import Lane, Tokens

# Up to this many rows, a pass spends most of its time reading the weights, so guesses cost little.
CHEAP_ROWS = 48


@dataclass(eq=False)
class Draft:
    """One answer as one member writes it."""

    lane: Lane
    nodes: list[int]  # the one whose state predicts the next token, then any guesses; none once it has ended
    room: int  # the most tokens it may have
    stream: np.random.Generator
    source: Tokens  # the context and prompt
    steps: list[Step] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)  # on its tokens, while all members wrote alike
    _settled: int = 0  # the lane's size before the guesses

    def run_ahead(self, most: int) -> None:
        """It must be its lane's only writer, so that wrong guesses can be taken off the lane's end."""
        self._settled = len(self.lane.tokens)
        written = tuple(step[0] for step in self.steps)
        for token in guess(self.source, written, min(most, self.room - len(written) - 1)):
            self.nodes.append(self.lane.child(self.nodes[-1], token, wanted=True))

    def take(self, steps: Sequence[Step], end: int) -> None:
        """Keep the steps, one for each node, as far as the guesses held."""
        held = 0
        while held + 1 < len(steps) and end != steps[held][0] == self.lane.tokens[self.nodes[held + 1]]:
            held += 1
        if held + 1 < len(steps):
            self.lane.cut(max(self._settled, self.nodes[held] + 1))
        self.steps += steps[: held + 1]
        token = self.steps[-1][0]
        ended = token == end or len(self.steps) == self.room
        self.nodes = [] if ended else [self.lane.child(self.nodes[held], token, wanted=True)]


def write(
    backbone: Backbone,
    drafts: Sequence[Draft],
    temperature: float,
    read: Callable[[], None],
    members: int | None,
) -> None:
    """Extend the drafts to their ends. `read` passes their lanes' unread nodes through the backbone.

    With `members`, each prompt has so many drafts in a row, one from every member of the ensemble.
    """
    end = backbone.tokenizer.eos_token_id
    alike = [drafts[n : n + members] for n in range(0, len(drafts), members)] if members else []
    while drafts:
        # A sample would spend its random numbers on wrong guesses, and so depend on its batch.
        if not temperature and (spare := CHEAP_ROWS // len(drafts) - 1) > 0:
            writers = Counter(draft.lane for draft in drafts)
            for draft in drafts:
                if writers[draft.lane] == 1:
                    draft.run_ahead(spare)
        read()
        alike = [own for own in alike if all(len(draft.nodes) == 1 for draft in own)]
        drafts = list(dict.fromkeys(chain(*alike, drafts)))
        states = torch.stack([draft.lane.states[node] for draft in drafts for node in draft.nodes])
        streams = [draft.stream for draft in drafts]
        steps, verdicts = head.draw(backbone.head, states, temperature, streams, len(alike), members or 1)
        for draft, verdict in zip(drafts, verdicts):
            draft.verdicts.append(verdict)
        left = iter(steps)
        for draft in drafts:
            draft.take([next(left) for _ in draft.nodes], end)
        drafts = [draft for draft in drafts if draft.nodes]
        alike = [own for own in alike if len({draft.steps[-1][0] for draft in own}) == 1]
