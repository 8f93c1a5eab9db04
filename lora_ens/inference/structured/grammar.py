"""Decoding held to a JSON Schema, through llguidance. Likelihoods stay the raw model's."""

import json
from functools import lru_cache
from itertools import takewhile
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from lora_ens.data.spans import splits_word
from lora_ens.data.structure import Schema, Structure
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder
from lora_ens.errors import LoraEnsError, first_line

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


def _spans(text: str, longest: int) -> list[str]:
    edges = [place for place in range(len(text) + 1) if not splits_word(text, place)]
    found = (
        text[start:end]
        for number, start in enumerate(edges)
        for end in takewhile((start + longest).__ge__, edges[number : number + longest + 1])
    )
    return sorted({own for own in found if own == own.strip()})


def _held_to_spans(structure: Structure, text: str) -> Schema:
    overlay: Schema = {}
    for path in structure.spans:
        place = overlay
        for key in path:
            place = place.setdefault("properties", {}).setdefault(key, {})
        place["$ref"] = "#/$defs/lora_ens_span"
    one = {"enum": [*_spans(text, structure.longest_span), None]}
    span = {"anyOf": [one, {"type": "array", "items": one}]}
    return structure.schema | {
        "$defs": structure.schema.get("$defs", {}) | {"lora_ens_span": span},
        "allOf": [*structure.schema.get("allOf", ()), overlay],
    }


class Grammar:
    """For the answers to one prompt, whose input is `text`."""

    def __init__(self, encoder: Encoder, structure: Structure, text: str | None = None) -> None:
        self.encoder = encoder
        matcher = _matcher(encoder, _held_to_spans(structure, text)) if text and structure.spans else None
        if not matcher or matcher.is_error():  # as when a schema allows none of the spans
            matcher = _matcher(encoder, structure.schema)
        if matcher.is_error():
            raise LoraEnsError(
                f"Cannot follow this schema: {first_line(ValueError(matcher.get_error()))[:300]}"
            )
        self._after: dict[Tokens, LLMatcher] = {(): matcher}

    def allows(self, tokens: Tokens) -> bool:
        """A whole answer, with its end marker."""
        matcher = self._after[()].deep_copy()
        return matcher.consume_tokens(list(tokens[:-1])) and matcher.is_accepting()

    def choose(
        self, written: Tokens, token: int, logprobs: Tensor, temperature: float, random: np.random.Generator
    ) -> int:
        """`token` if it may follow, or else another. What follows a rejected speculation does not matter."""
        if not (matcher := self._after.get(written)):
            return token
        if matcher.is_stopped():
            return self.encoder.end
        if not matcher.validate_tokens([token]):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(logprobs)])
            noise = temperature * random.gumbel(size=len(allowed)) if temperature else 0
            token = int(allowed[np.argmax(logprobs.cpu()[torch.from_numpy(allowed)].numpy() + noise)])
        if (*written, token) not in self._after:
            self._after[*written, token] = matcher.deep_copy()
            self._after[*written, token].consume_token(token)
        return token
