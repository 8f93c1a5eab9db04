"""Each field of an answer: the members' vote on it, and the measures of its doubt."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lora_ens.data.structure import Record, Structure, by_name, canonical, parsed
from lora_ens.data.tokenization.template import Encoder
from lora_ens.inference.parts import part_measures
from lora_ens.inference.prediction import Field, Prediction

_ABSENT = object()
_BETWEEN = re.compile(r"[\s,:{]*")


def voted(records: Sequence[Record]) -> Record:
    """Each key has its commonest value, or is left out if that is commoner. Ties go to the earlier record."""
    result = {}
    for key in dict.fromkeys(key for own in records for key in own):
        values = [own.get(key, _ABSENT) for own in records]
        ballots = [
            "" if own is _ABSENT else "{" if isinstance(own, dict) else canonical(own) for own in values
        ]
        if winner := Counter(ballots).most_common(1)[0][0]:
            inner = [own for own in values if isinstance(own, dict)]
            result[key] = voted(inner) if winner == "{" else values[ballots.index(winner)]
    return result


def _places(text: str, start: int = 0, prefix: str = "") -> Iterator[tuple[str, tuple[int, int]]]:
    """Where each field stands, with its key, in the object that opens at `start`."""

    def read(place: int) -> tuple[Any, int]:
        return json.JSONDecoder().raw_decode(text, place)

    while text[start := _BETWEEN.match(text, start).end()] != "}":  # type: ignore[union-attr]
        key, end = read(start)
        value, end = read(opening := len(text) - len(text[end:].lstrip(": \n\t\r")))
        yield prefix + key, (start, end)
        if isinstance(value, dict):
            yield from _places(text, opening, f"{prefix}{key}.")
        start = end


def fields_of(p: Prediction, structure: Structure, encoder: Encoder) -> dict[str, Field]:
    """Every field that is known or given. One that the answer lacks has the value None."""
    record = None if p.cut_off else parsed(p.answer)
    values, drafts = by_name(record), [by_name(parsed(own.answer)) for own in p.drafts]
    places, measure = dict(_places(p.answer)) if record else {}, part_measures(p, encoder)
    found = {}
    for name in dict.fromkeys([*structure.fields, *values]):
        # The token after a value is what ends it. A field could have been left out at any token.
        measures = measure(places[name] if name in values else (0, len(p.answer)), 1)
        measures["votes"] = sum(draft.get(name) == values.get(name) for draft in drafts) / len(drafts)
        found[name] = Field(values.get(name), None, {} if record is None else measures)
    return found
