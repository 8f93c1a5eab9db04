"""Constrained decoding for extractive answers: never empty and, if asked, a span of the context."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from lora_ens.data.spans import spans_of, starts_of
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder

LIKELIEST = 16  # tokens tried before those that the context itself would go on with
LEAST_START = 1 / 30  # the least probability of a runner-up's first token, over that of the likeliest
LOOKAHEAD = 24  # characters
PARTIAL = "\ufffd"  # what the first bytes of a character decode to


def pick(options: list[int], logprobs: Tensor, temperature: float, random: np.random.Generator) -> int:
    noise = temperature * random.gumbel(size=len(options)) if temperature else 0
    return options[int(np.argmax(np.array(logprobs[options].tolist()) + noise))]


@dataclass(eq=False)
class Constraint:
    """It compares text, since a span's tokens alone may differ from those it has in the context."""

    encoder: Encoder
    context: str | None
    _allowed: dict[Tokens, bool] = field(default_factory=dict)
    _starts: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # summed over members
    _begun: list[int] = field(default_factory=list)  # each member's first token
    _offered: list[int] = field(default_factory=list)  # each runner-up's

    def choose(
        self, written: Tokens, token: int, logprobs: Tensor, temperature: float, random: np.random.Generator
    ) -> int:
        """`token` if it may follow, or else another. What follows a rejected speculation does not matter."""
        token = self._allowed_token(written, token, logprobs, temperature, random)
        if not written:
            self._begun.append(token)
            values, tokens = logprobs.topk(min(LIKELIEST, len(logprobs)))
            for own, probability in zip(tokens.tolist(), values.exp().tolist()):
                self._starts[own] += probability
        return token

    def another_start(self) -> int:
        """The first token that the members found likeliest, of those with which no answer has begun."""
        likeliest = sorted(self._starts, key=self._starts.__getitem__, reverse=True)
        least = LEAST_START * max(self._starts[own] for own in self._begun)
        taken = {*self._begun, *self._offered}
        free = (own for own in likeliest if self._starts[own] >= least and own not in taken)
        self._offered.append(next((own for own in free if self.allows((own,))), self.encoder.end))
        return self._offered[-1]

    def _allowed_token(
        self, written: Tokens, token: int, logprobs: Tensor, temperature: float, random: np.random.Generator
    ) -> int:
        if self.allows((*written, token)) or (written and not self.allows(written)):
            return token
        likely = logprobs.topk(min(LIKELIEST, len(logprobs))).indices.tolist()
        options = [own for own in likely if self.allows((*written, own))] or [
            own for own in (*self._continuations(written), self.encoder.end) if self.allows((*written, own))
        ]
        return pick(options, logprobs, temperature, random) if options else self.encoder.end

    def allows(self, tokens: Tokens) -> bool:
        if tokens not in self._allowed:
            self._allowed[tokens] = self._check(tokens)
        return self._allowed[tokens]

    def _check(self, tokens: Tokens) -> bool:
        text, ended = self.encoder.text(tokens), tokens[-1] == self.encoder.end
        if self.context is None:
            return not ended or bool(text.strip())
        if ended:
            return text == text.strip() and bool(spans_of(self.context, text))
        if text.endswith(PARTIAL) and text not in self.context:
            return tokens[-1] in self._continuations(tokens[:-1])
        return text == text.lstrip() and next(starts_of(self.context, text), len(self.context)) < len(
            self.context
        )

    def _continuations(self, written: Tokens) -> list[int]:
        context, whole = self.context or "", written
        while whole and self.encoder.text(whole).endswith(PARTIAL):
            whole = whole[:-1]
        text, partial = self.encoder.text(whole) if whole else "", written[len(whole) :]
        ends = (start + len(text) for start in starts_of(context, text))
        rests = {context[end : end + len(partial) + LOOKAHEAD] for end in ends}
        ahead = (self.encoder.continuation(rest, first=not whole) for rest in rests)
        return sorted({own[len(partial)] for own in ahead if own[: len(partial)] == partial != own})
