"""Decoding held to a JSON Schema, through llguidance. Likelihoods stay the raw model's."""

import json
from functools import lru_cache
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from lora_ens.data.structure import Schema, Structure
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder
from lora_ens.errors import LoraEnsError, first_line
from lora_ens.inference.constraint import LIKELIEST, pick
from lora_ens.inference.structured.span_fields import SpanFields

_SPACING = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
}  # as `canonical` has it


@lru_cache(4)
def _vocabulary(tokenizer: Any) -> LLTokenizer:
    return llguidance.hf.from_tokenizer(tokenizer)


def _matcher(encoder: Encoder, schema: Schema) -> LLMatcher:
    space = '" " ' * len(encoder.template.before_answer)
    grammar = f"start: {space}record\nrecord: %json {json.dumps(schema | {'x-guidance': _SPACING})}"
    return LLMatcher(_vocabulary(encoder.tokenizer), grammar, log_level=0)


class Grammar:
    """For the answers to one prompt, whose input is `text`."""

    def __init__(self, encoder: Encoder, structure: Structure, text: str | None = None) -> None:
        self.encoder, self._vocabulary = encoder, _vocabulary(encoder.tokenizer)
        self._spans = SpanFields(structure.spans, text) if text and structure.spans else None
        if (matcher := _matcher(encoder, structure.schema)).is_error():
            raise LoraEnsError(
                f"Cannot follow this schema: {first_line(ValueError(matcher.get_error()))[:300]}"
            )
        self._after: dict[Tokens, LLMatcher] = {(): matcher}

    def allows(self, tokens: Tokens) -> bool:
        """A whole answer, with its end marker."""
        matcher = self._after[()].deep_copy()
        fits = matcher.consume_tokens(list(tokens[:-1])) and matcher.is_accepting()
        return fits and self._keeps_spans((), tokens[:-1])

    def _keeps_spans(self, written: Tokens, more: Tokens) -> bool:
        spelt = (self._vocabulary.decode_bytes(list(own)) for own in (written, more))
        return not self._spans or self._spans.allows(*spelt)

    def _options(self, written: Tokens, logprobs: Tensor) -> list[int]:
        """The likeliest that the schema allows and that keep to spans. If none does, the schema wins."""
        allowed = np.flatnonzero(
            np.frombuffer(self._after[written].compute_logit_bias(), np.uint8)[: len(logprobs)]
        )
        likely = allowed[
            logprobs[torch.from_numpy(allowed)].topk(min(LIKELIEST, len(allowed))).indices.numpy()
        ].tolist()
        if (options := [own for own in likely if self._keeps_spans(written, (own,))]) or not self._spans:
            return options
        ahead = self._spans.continuations(self._vocabulary.decode_bytes(list(written)))
        firsts = {token for own in ahead for token in self._vocabulary.tokenize_bytes(own)[:1]}
        return [
            own for own in sorted(firsts) if own in allowed and self._keeps_spans(written, (own,))
        ] or likely

    def choose(
        self, written: Tokens, token: int, logprobs: Tensor, temperature: float, random: np.random.Generator
    ) -> int:
        """`token` if it may follow, or else another. What follows a rejected speculation does not matter."""
        if not (matcher := self._after.get(written)):
            return token
        if matcher.is_stopped():
            return self.encoder.end
        if not (matcher.validate_tokens([token]) and self._keeps_spans(written, (token,))):
            token = pick(
                self._options(written, logprobs.cpu()) or [self.encoder.end], logprobs, temperature, random
            )
        if (*written, token) not in self._after:
            self._after[*written, token] = matcher.deep_copy()
            self._after[*written, token].consume_token(token)
        return token
