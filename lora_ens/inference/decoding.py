"""Decoding. A finished answer leaves the batch, and the last few use speculative decoding."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from typing import Self

import numpy as np
import torch

from lora_ens.data.tokenization import Tokens
from lora_ens.engine import head
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.head import Step, TokenScore
from lora_ens.engine.tree import Trie
from lora_ens.inference.constraint import Constraint
from lora_ens.inference.structured.grammar import Grammar

MAX_DRAFT_TOKENS = 8
RUNNER_UP_TOKENS = 8  # longer ones seldom win, and would keep a batch waiting


def speculative_draft(source: Tokens, written: Tokens, most: int) -> Tokens:
    """What followed the answer's last tokens when they were last seen: as many tokens as match."""
    text = "".join(map(chr, source + written))  # to search it as a string
    for length in range(min(len(written), MAX_DRAFT_TOKENS), 0, -1):
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            after = text[found + length :] * MAX_DRAFT_TOKENS  # a loop goes on looping
            return tuple(map(ord, after[: min(most, length)]))
    return ()


# Up to this many rows, a pass spends most of its time reading the weights, so more rows cost little.
CHEAP_ROWS = 48
SCORE_WHILE_ALIKE = True  # the head then need not run again for those tokens


@dataclass(eq=False)
class Decoder:
    """One answer as one member writes it."""

    trie: Trie
    nodes: list[int]  # its last token's, then those of a speculative draft; none once it has ended
    room: int  # the most tokens it may have
    stream: np.random.Generator
    source: Tokens  # the context and prompt
    constraint: Constraint | Grammar | None = None
    steps: list[Step] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)  # on its tokens, while all members wrote alike
    empty_logprob: float = -np.inf  # of the empty answer, which a constraint rules out
    _settled: int | None = None  # the trie's size before the speculated tokens, if they may be taken off

    def speculate(self, most: int, alone: bool) -> None:
        """Only if it is `alone` in its trie can rejected tokens be taken off the trie's end."""
        self._settled = len(self.trie.tokens) if alone else None
        written = tuple(step[0] for step in self.steps)
        for token in speculative_draft(self.source, written, min(most, self.room - len(written) - 1)):
            self.nodes.append(self.trie.child(self.nodes[-1], token, wanted=True))

    def constrain(self, place: int, temperature: float, token: int, logprobs: torch.Tensor) -> int:
        """The token to follow that of its `place`-th node."""
        assert self.constraint
        speculated = (self.trie.tokens[node] for node in self.nodes[1 : place + 1])
        written = (*(step[0] for step in self.steps), *speculated)
        if not written:
            self.empty_logprob = float(logprobs[self.constraint.encoder.end])
        return self.constraint.choose(written, token, logprobs, temperature, self.stream)

    def take(self, steps: Sequence[Step], end: int) -> None:
        """Keep the steps, one for each node, as far as the speculated tokens held."""
        held = 0
        while held + 1 < len(steps) and end != steps[held][0] == self.trie.tokens[self.nodes[held + 1]]:
            held += 1
        if held + 1 < len(steps) and self._settled is not None:
            self.trie.cut(max(self._settled, self.nodes[held] + 1))
        self.steps += steps[: held + 1]
        token = self.steps[-1][0]
        ended = token == end or len(self.steps) == self.room
        self.nodes = [] if ended else [self.trie.child(self.nodes[held], token, wanted=True)]


class RunnerUp(Decoder):
    """It begins as no member did, so it must take its first step after theirs."""

    @classmethod
    def beside(cls, own: Decoder) -> Self:
        room = min(own.room, RUNNER_UP_TOKENS)
        return cls(own.trie, [*own.nodes], room, own.stream, own.source, own.constraint)

    def constrain(self, place: int, temperature: float, token: int, logprobs: torch.Tensor) -> int:
        if self.steps or not isinstance(self.constraint, Constraint):
            return super().constrain(place, temperature, token, logprobs)
        return self.constraint.another_start()


def decode(
    backbone: Backbone,
    decoders: Sequence[Decoder],
    temperature: float,
    forward: Callable[[], None],
    members: int | None,
) -> None:
    """Extend the decoders to their ends. `forward` passes their tries' pending nodes through the backbone.

    With `members`, each prompt has so many decoders in a row, one from every member of the ensemble.
    Runners-up come after all of those.
    """
    end = backbone.tokenizer.eos_token_id
    voters = [own for own in decoders if not isinstance(own, RunnerUp)]
    alike = list(batched(voters, members)) if members and SCORE_WHILE_ALIKE else []
    while decoders:
        # A sample would spend its random numbers on rejected tokens, and so depend on its batch.
        if not temperature and (spare := CHEAP_ROWS // len(decoders) - 1) > 0:
            writers = Counter(decoder.trie for decoder in decoders)
            for decoder in decoders:
                # Extracts are too short for their rejected tokens to fill the cache.
                if (alone := writers[decoder.trie] == 1) or isinstance(decoder.constraint, Constraint):
                    decoder.speculate(spare, alone)
        forward()
        alike = [own for own in alike if all(len(decoder.nodes) == 1 for decoder in own)]
        decoders = list(dict.fromkeys(chain(*alike, decoders)))
        states = torch.stack([decoder.trie.states[node] for decoder in decoders for node in decoder.nodes])
        streams = [decoder.stream for decoder in decoders]
        constraints = [
            partial(decoder.constrain, place, temperature)
            for decoder in decoders
            if decoder.constraint
            for place in range(len(decoder.nodes))
        ]
        steps, scores = head.sample(
            backbone.head, states, temperature, streams, len(alike), members or 1, constraints
        )
        for decoder, score in zip(decoders, scores):
            decoder.scores.append(score)
        left = iter(steps)
        for decoder in decoders:
            decoder.take([next(left) for _ in decoder.nodes], end)
        decoders = [decoder for decoder in decoders if decoder.nodes]
        alike = [own for own in alike if len({decoder.steps[-1][0] for decoder in own}) == 1]
