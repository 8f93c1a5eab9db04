"""Answers that are JSON objects: their fields, and the schema that they follow."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_ens.data.spans import spans_of
from lora_ens.errors import LoraEnsError

Record = dict[str, Any]
Schema = dict[str, Any]
Path = tuple[str, ...]

MAX_DEPTH, MAX_FIELDS = 32, 1000
SPAN_SHARE = 0.95
MAX_ENUM, ENUM_NOVELTY = 100, 0.02  # a field is a fixed list if so few of its values occur only once
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [own for own in level if isinstance(own, dict | list)]:
        depth, level = (
            depth + 1,
            [x for own in level for x in (own.values() if isinstance(own, dict) else own)],
        )
    return depth


def parsed(text: str) -> Record | None:
    """None unless it is one JSON object."""
    try:
        record = json.loads(text) if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return record if _depth(record) <= MAX_DEPTH else None


def canonical(record: Any) -> str:
    return json.dumps(record, ensure_ascii=False, sort_keys=True, default=str)


def leaves(record: Record, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Its fields. A list is one field."""
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def by_name(record: Record | None) -> Record:
    """Its fields that have a value, named as address.town is."""
    return {".".join(path): value for path, value in leaves(record or {}) if value is not None}


def as_schema(given: Any) -> Schema:
    """From a JSON Schema or a Pydantic class. Keys are put in order, and no others are allowed."""
    given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(given, Mapping) or _depth(dict(given)) > 3 * MAX_DEPTH:
        raise LoraEnsError(
            f"schema must be a JSON Schema or a Pydantic class, nested at most {MAX_DEPTH} deep."
        )

    def closed(part: Schema) -> Schema:
        is_object = part.get("type") == "object" and part.get("properties")
        return {"additionalProperties": False} | part if is_object else part

    return json.loads(canonical(given), object_hook=closed)


def _schema_of(values: Sequence[Any], spans: set[Path], path: Path = ()) -> Schema:
    options: list[Schema] = []
    if records := [own for own in values if isinstance(own, dict)]:
        keys = Counter(key for own in records for key in own)
        properties = {
            key: _schema_of([r[key] for r in records if key in r], spans, (*path, key)) for key in keys
        }
        required = sorted(key for key, count in keys.items() if count == len(records))
        options.append(
            {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        )
    if lists := [own for own in values if isinstance(own, list)]:
        options.append({"type": "array", "items": _schema_of([x for own in lists for x in own], spans, path)})
    texts = Counter(own for own in values if isinstance(own, str))
    singles = sum(count == 1 for count in texts.values())
    is_enum = path not in spans and len(texts) <= MAX_ENUM and singles + 1 <= ENUM_NOVELTY * texts.total()
    for name in sorted({_TYPES[type(own)] for own in values if type(own) in _TYPES}):
        options.append({"enum": sorted(texts)} if name == "string" and is_enum else {"type": name})
    return options[0] if len(options) == 1 else {"anyOf": options} if options else {}


@dataclass(frozen=True)
class Structure:
    """What an ensemble knows of its answers. `spans` are the fields whose values stand in the input."""

    schema: Schema
    fields: list[str] = field(default_factory=list)
    spans: list[list[str]] = field(default_factory=list)

    @classmethod
    def learn(cls, records: Sequence[Record], inputs: Sequence[str], schema: Schema | None) -> "Structure":
        found: dict[Path, list[tuple[Any, str]]] = {}
        for record, text in zip(records, inputs):
            for path, value in leaves(record):
                items = value if isinstance(value, list) else [value]
                found.setdefault(path, []).extend((own, text) for own in items if own not in (None, ""))
        if len(found) > MAX_FIELDS:
            raise LoraEnsError(
                f"The answers have {len(found):,} different fields, and the limit is {MAX_FIELDS:,}."
            )
        spans = {
            path
            for path, pairs in found.items()
            if {type(own) for own, _ in pairs} == {str}
            and sum(bool(spans_of(text, own)) for own, text in pairs) >= SPAN_SHARE * len(pairs)
        }
        names, paths = sorted(map(".".join, found)), sorted(map(list, spans))
        return cls(as_schema(schema or _schema_of(records, spans)), names, paths)
