"""Holding some fields of a JSON answer to spans of the input. A grammar would have to list every span."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate, islice

from pydantic_core import from_json

from lora_ens.data.spans import spans_of, splits_word
from lora_ens.data.structure import leaves

_STRING = re.compile(rb'"((?:[^"\\]|\\.)*\\?)("?)', re.DOTALL)  # the last may be unfinished
_MARK = "\0here"
LOOKAHEAD, MAX_PLACES = 24, 64  # bytes; occurrences


class SpanFields:
    """It compares bytes as JSON spells them, since a token can end inside a character or an escape."""

    def __init__(self, paths: list[list[str]], text: str) -> None:
        self.paths, self.text = set(map(tuple, paths)), text.strip()
        spelt = [json.dumps(own, ensure_ascii=False)[1:-1].encode() for own in self.text]
        offsets = enumerate(zip(self.text, accumulate(map(len, spelt), initial=0)))
        self._starts = {at for n, (own, at) in offsets if not (own.isspace() or splits_word(self.text, n))}
        self._spelt, self._held = b"".join(spelt), dict[bytes, bool]()

    def _is_held(self, before: bytes) -> bool:
        """Whether the string that follows is a span field's value."""
        if before not in self._held:
            record = from_json(before + json.dumps(_MARK).encode(), allow_partial=True)
            self._held[before] = isinstance(record, dict) and any(
                path in self.paths and _MARK in (own if isinstance(own, list) else [own])
                for path, own in leaves(record)
            )
        return self._held[before]

    def _ends(self, begun: bytes) -> Iterator[int]:
        start = -1
        while (start := self._spelt.find(begun, start + 1)) >= 0:
            if start in self._starts:
                yield start + len(begun)

    def allows(self, written: bytes, more: bytes) -> bool:
        for found in _STRING.finditer(whole := written + more):
            if found.end() > len(written) and found[1] and self._is_held(whole[: found.start()]):
                if not any(self._ends(found[1])):
                    return False
                if found[2] and not (
                    (value := json.loads(found[0])) == value.strip() and spans_of(self.text, value)
                ):
                    return False
        return True

    def continuations(self, written: bytes) -> list[bytes]:
        """What may follow, where `written` ends inside a span."""
        begun = [own[1] for own in _STRING.finditer(written) if not own[2]]
        ends = islice(self._ends(begun[0]), MAX_PLACES) if begun else ()
        return [b'"', *(self._spelt[end : end + size] for end in ends for size in (1, LOOKAHEAD))]
