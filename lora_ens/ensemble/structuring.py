"""What `fit` notices of the examples' form: conversations, and answers that are JSON objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lora_ens.data import Example
from lora_ens.data.chat import SYSTEM
from lora_ens.data.structure import Structure, as_schema, canonical, parsed
from lora_ens.data.tokenization.chat import Chat
from lora_ens.data.tokenization.template import Encoder
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.roster import Roster
from lora_ens.errors import LoraEnsError
from lora_ens.inference.structured.grammar import Grammar

MOSTLY = 0.9  # if so many answers are JSON objects, the others are slips


def for_chat(roster: Roster, manifest: Manifest, examples: Sequence[Example]) -> tuple[Roster, Manifest]:
    """New members learn conversations if any example is one. A system prompt is then read once for all."""
    if any(own.is_trained for own in roster.members) or not any(own.chat for own in examples):
        return roster, manifest
    thinking = any(own.answers[0].lstrip().startswith("<think>") for own in examples)
    chat = Chat(roster.backbone.tokenizer, bool(manifest.template.closing), thinking)
    template = replace(manifest.template, chat=True, thinking=thinking, before_reply=chat.before_answer())
    if manifest.adapter.read_context_once and any(
        role == SYSTEM for own in examples for role, _ in own.turns
    ):
        roster = roster.activated(chat.user_marker())
    return roster, replace(manifest, template=template)


def for_json(
    manifest: Manifest, examples: list[Example], schema: Any, encoder: Encoder
) -> tuple[Manifest, list[Example]]:
    """With the answers in one spelling. `schema` is as `fit` takes it."""
    records, earlier = [parsed(own.answers[0]) for own in examples], manifest.structure
    objects = [own for own in records if own is not None]
    if schema is False or manifest.choices or (not schema and len(objects) < MOSTLY * len(records)):
        return replace(manifest, structure=None), examples
    if None in records:
        raise LoraEnsError(
            f"Example {records.index(None) + 1}'s answer is no JSON object. Correct it or, to train on the "
            "answers as text, pass schema=False (--schema false)."
        )
    examples = [replace(own, answers=(canonical(r), *own.answers[1:])) for own, r in zip(examples, objects)]
    structure = Structure.learn(
        objects, [own.text for own in examples], as_schema(schema) if schema else None
    )
    if schema:
        grammar = Grammar(encoder, structure)
        for number, answer in enumerate(encoder.answers([own.answers[0] for own in examples]), 1):
            if not grammar.allows(answer):
                raise LoraEnsError(f"Example {number}'s answer does not fit the schema. Correct either.")
    elif earlier:  # a few more examples need not show all that the members have learned
        if all(map(Grammar(encoder, earlier).allows, encoder.answers([own.answers[0] for own in examples]))):
            return manifest, examples
        either = {"anyOf": [earlier.schema, structure.schema], "$defs": earlier.schema.get("$defs", {})}
        structure = replace(structure, schema=either, fields=sorted({*earlier.fields, *structure.fields}))
    return replace(manifest, structure=structure), examples
