"""Examples, from whatever form a user holds them in."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from numbers import Number
from typing import Any

import numpy as np

from lora_ens.data import chat
from lora_ens.data.chat import Turn
from lora_ens.data.example import NO_ANSWER, Example
from lora_ens.data.matching import normalised
from lora_ens.data.spans import are_extracts
from lora_ens.data.structure import canonical
from lora_ens.data.tables.hub import with_label_names
from lora_ens.data.tables.reading import open_table
from lora_ens.data.tables.sheet import Need, Numeral, Sheet, by_key, column_key, plain
from lora_ens.errors import LoraEnsError
from lora_ens.settings import TextEncoding

USUAL_NAMES = {
    "prompt": ("prompt", "question", "instruction", "text", "input", *chat.COLUMNS),
    "answer": ("answer", "answers", "completion", "label", "output", "response", "category"),
    "context": ("context",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "correct": ("correct",),
}
VERDICTS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Columns(TextEncoding):
    """Where a table keeps its examples. Names match in any letter case.

    Args:
        prompt_column: Default: prompt, or else question, instruction, text or input.
        answer_column: Default: answer, or else answers, completion, label, output, response or category.
        context_column: Default: context if there is one or, beside an instruction, input.
    """

    prompt_column: str | None = None
    answer_column: str | None = None
    context_column: str | None = None

    def need(self, role: str, labelled: bool = False) -> Need:
        given = getattr(self, f"{role}_column", None)
        optional = not (role == "prompt" or (labelled if role == "answer" else given))
        hint = f"Name it with --{role}_column, or rename it."
        return Need([given] if given else USUAL_NAMES[role], hint, optional)

    def headings(self, keyed: dict[str, Any], labelled: bool) -> dict[str, Any]:
        """The column that plays each role, where one does. None plays two unless the user says so."""
        given = {
            column_key(own) for own in (self.prompt_column, self.answer_column, self.context_column) if own
        }
        free = {key: name for key, name in keyed.items() if key not in given}
        found = {
            role: self.need(role).among(keyed if getattr(self, f"{role}_column", None) else free)
            for role in USUAL_NAMES
        }
        if not self.prompt_column and (messages := Need(chat.COLUMNS).among(free)) and not found["answer"]:
            found["prompt"] = messages
        if column_key(found["prompt"]) == "instruction" and not self.prompt_column:  # as Alpaca has it
            found["context"] = found["context"] or free.get("input")
        else:
            found["history"] = None
        return {
            role: name for role, name in found.items() if name is not None and (labelled or role != "answer")
        }

    def open(self, source: str | os.PathLike[str], *, labelled: bool) -> Sheet:
        prompt, answer, context = (self.need(role, labelled) for role in ("prompt", "answer", "context"))
        if not self.answer_column:  # a conversation holds its own
            answer = answer._replace(names=[*answer.names, *chat.COLUMNS])
        return open_table(source, [prompt, answer, context], self.encoding)

    def examples(self, sheet: Sheet, *, labelled: bool, unanswered: bool = False) -> Iterator[Example]:
        names = self.headings(sheet.keyed, labelled)
        for role in ("prompt", "answer")[: 1 + labelled] if sheet.size else ():
            if role not in names and column_key(names.get("prompt")) not in chat.COLUMNS:
                raise LoraEnsError(f"{sheet.name} has no column left for the {role}. Pass --{role}_column.")
        for name in names.values():
            sheet.column(Need([name]))
        for number, row in enumerate(sheet.rows(), 1):
            example = _example(row, names, f"Example {number}", labelled)
            if example.answers == NO_ANSWER and not unanswered:
                raise _empty_answer(f"Example {number}")
            yield example

    def read(self, source: str | os.PathLike[str], *, labelled: bool) -> list[Example]:
        sheet = self.open(source, labelled=labelled)
        if labelled and not sheet.size:
            raise LoraEnsError(
                f"{source} holds no examples. At least one, with a prompt and an answer, is needed."
            )
        examples = _as_a_whole(list(self.examples(sheet, labelled=labelled, unanswered=True)))
        return [turn for own in examples for turn in own.by_turn()] if labelled else examples


def read_examples(source: Any, *, labelled: bool) -> list[Example]:
    """Read a path, DataFrame, Dataset, or list of dicts (or, unlabelled, of strings)."""
    if isinstance(source, str) and not labelled:
        raise LoraEnsError("Prompts come as a list: pass [prompt], or a pathlib.Path for a file.")
    if isinstance(source, str | os.PathLike):
        return Columns().read(source, labelled=labelled)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise LoraEnsError(
            f"Examples must be a path, DataFrame, Dataset or list of dicts, not a {type(source).__name__}."
        )
    features = getattr(source, "features", None)
    rows = list(with_label_names(source, features if isinstance(features, Mapping) else None))
    examples = [_from_row(row, f"Example {number}", labelled) for number, row in enumerate(rows, 1)]
    if labelled and not examples:
        raise LoraEnsError("There are no examples. At least one, with a prompt and an answer, is needed.")
    pairs = zip(_as_a_whole(examples), rows)
    return [
        x
        for own, row in pairs
        for x in (own.by_turn() if labelled and not isinstance(row, Example) else [own])
    ]


@lru_cache(16)
def _headings(keys: tuple[Any, ...], labelled: bool) -> dict[str, Any]:
    return Columns().headings(by_key(keys), labelled)


def _from_row(row: Any, where: str, labelled: bool) -> Example:
    if isinstance(row, Example):
        cells = {"prompt": row.prompt, "answer": row.answers, "context": row.typed_context or row.context}
        return replace(_from_row(cells, where, labelled), turns=row.turns, chat=row.chat, correct=row.correct)
    if isinstance(row, str):
        row = {"prompt": row}
    elif isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise LoraEnsError(f"{where} is a {type(row).__name__}; it must be a dict with a 'prompt'.")
    names = _headings(tuple(row), labelled)
    for name in ("prompt", "answer")[: 1 + labelled]:
        if name not in names and column_key(names.get("prompt")) not in chat.COLUMNS:
            raise LoraEnsError(f"{where} has no {name!r}; it has {', '.join(map(repr, row))}.")
    return _example(row, names, where, labelled)


def _conversation(cells: dict[str, Any], turns: list[Turn], where: str) -> list[Turn]:
    """Take the last prompt and its answer out of `turns`, and put them among the cells."""
    if turns and turns[-1].role == chat.ASSISTANT:
        cells.setdefault("answer", turns.pop().content)
    if not turns or turns[-1].role != chat.USER:
        raise LoraEnsError(
            f"{where} must end with the user's message, or with that and the assistant's answer."
        )
    cells["prompt"] = turns.pop().content
    return turns


def _answers(golds: Any, where: str) -> tuple[str, ...]:
    if isinstance(golds, Mapping) and "text" in golds and golds.keys() <= {"text", "answer_start"}:
        golds = golds["text"]  # as SQuAD has them on the Hub
    golds = golds if isinstance(golds, list | tuple | np.ndarray) else [golds]
    return tuple(text for gold in golds if (text := _reply(gold, f"{where}'s answer")).strip()) or NO_ANSWER


def _reply(value: Any, where: str) -> str:
    return as_text(canonical(plain(dict(value))) if isinstance(value, Mapping) else value, where)


def _example(row: Mapping[Any, Any], names: dict[str, Any], where: str, labelled: bool) -> Example:
    cells, heading = {role: row.get(name) for role, name in names.items()}, column_key(names["prompt"])
    turns, may_talk = chat.history_of(cells.get("history")), not isinstance(cells["prompt"], str)
    messages = chat.listed_in(cells["prompt"]) if may_talk or heading in chat.COLUMNS else None
    if messages and isinstance(messages[0], Mapping):
        turns = _conversation(cells, chat.turns_of(messages, where), where)
        if isinstance(given := cells.get("answer"), list) and given and isinstance(given[-1], Mapping):
            cells["answer"] = given[-1].get("content", given)  # a completion that is a message
    if as_text(cells.get("system"), f"{where}'s system prompt").strip():
        turns.insert(0, Turn(chat.SYSTEM, cells["system"]))
    if not (prompt := as_text(cells["prompt"], f"{where}'s prompt")).strip():
        raise LoraEnsError(f"{where} has an empty prompt. Fill it in or leave the row out.")
    answers = _answers(cells.get("answer"), where) if labelled else ()
    context = as_text(typed := cells.get("context"), f"{where}'s context")
    if answers == NO_ANSWER and not context.strip():
        raise _empty_answer(where)
    return Example(
        str(prompt),
        answers,
        str(context),
        typed_context=str(typed) if isinstance(typed, str) and typed != context else "",
        turns=tuple(Turn(role, str(_reply(text, f"A message of {where}"))) for role, text in turns),
        chat=bool(messages or turns) or heading == "instruction",
        correct=VERDICTS.get(str(cells.get("correct")).strip().lower().removesuffix(".0")),
    )


def _empty_answer(where: str) -> LoraEnsError:
    return LoraEnsError(f"{where} has an empty answer. Fill it in or leave the row out.")


def _as_a_whole(examples: list[Example]) -> list[Example]:
    """Where answers come from contexts, an empty one means that there is none. Elsewhere it is a gap."""
    empty = next((number for number, own in enumerate(examples, 1) if own.answers == NO_ANSWER), None)
    if empty and not are_extracts((own.context, own.answers[0]) for own in examples):
        raise _empty_answer(f"Example {empty}")
    return _spelt_alike(examples)


def _spelt_alike(examples: list[Example]) -> list[Example]:
    """Answers that are equal numbers, such as 1 and 1.0, all get the shortest of their spellings."""
    numerals = {own for example in examples for own in example.answers if isinstance(own, Numeral)}
    if not numerals:
        return examples
    shortest = {Decimal(own): str(own) for own in sorted(numerals, key=lambda own: (-len(own), own))}

    def spelt(answer: str) -> str:
        return shortest[Decimal(answer)] if isinstance(answer, Numeral) else answer

    return [replace(example, answers=tuple(map(spelt, example.answers))) for example in examples]


def as_text(value: Any, where: str) -> str:
    """A number comes back as a `Numeral`."""
    if not (value is None or isinstance(value, str | Number | np.bool_ | date | time)):
        raise LoraEnsError(f"{where} is a {type(value).__name__}; it must be text.")
    if value is None or value != value:  # NaN is how tables mark a gap
        return ""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, Numeral | int | float | Decimal | np.integer | np.floating):
        return Numeral(value)
    try:
        (text := str(value)).encode()
    except UnicodeEncodeError as error:
        raise LoraEnsError(f"{where} holds a broken character at position {error.start}.") from error
    return normalised(text)
