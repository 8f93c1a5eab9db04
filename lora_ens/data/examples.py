"""Examples, from whatever form a user holds them in."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from numbers import Number
from typing import Any

import numpy as np

from lora_ens.data.matching import normalised
from lora_ens.data.seeds import stream
from lora_ens.data.spans import are_extracts
from lora_ens.data.tables.hub import with_label_names
from lora_ens.data.tables.reading import open_table
from lora_ens.data.tables.sheet import Need, Numeral, Sheet, by_key, column_key
from lora_ens.errors import LoraEnsError
from lora_ens.settings import TextEncoding

NO_ANSWER = ("",)  # the gold answers of a prompt that its context does not answer

USUAL_NAMES = {
    "prompt": ("prompt", "question", "instruction", "text", "input"),
    "answer": ("answer", "answers", "completion", "label", "output", "response", "category"),
    "context": ("context",),
    "system": ("system", "system_prompt"),
}


@dataclass(frozen=True)
class Example:
    """A prompt with its context and gold answers. Training uses the first answer."""

    prompt: str
    answers: tuple[str, ...] = ()
    context: str = ""
    kind: str = ""  # a task's own label, such as an article or a difficulty
    typed_context: str = field(default="", compare=False, repr=False)  # before `normalised`, if that differs

    def typed_offset(self, offset: int) -> int:
        """Where a place in `context` lies in the text that the user gave."""
        if not (typed := self.typed_context):
            return offset
        return bisect_right(range(len(typed) + 1), offset, key=lambda end: len(normalised(typed[:end]))) - 1

    @property
    def group(self) -> str:
        """Examples of one group are not independent, so they are split and resampled together."""
        return self.context or self.prompt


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
        if (
            found["context"] is None
            and not self.prompt_column
            and column_key(found["prompt"]) == "instruction"
        ):
            found["context"] = free.get("input")  # as Alpaca has it
        return {
            role: name for role, name in found.items() if name is not None and (labelled or role != "answer")
        }

    def open(self, source: str | os.PathLike[str], *, labelled: bool) -> Sheet:
        needs = [self.need(role, labelled) for role in ("prompt", "answer", "context")]
        return open_table(source, needs, self.encoding)

    def examples(self, sheet: Sheet, *, labelled: bool, unanswered: bool = False) -> Iterator[Example]:
        names = self.headings(sheet.keyed, labelled)
        for role in ("prompt", "answer")[: 1 + labelled] if sheet.size else ():
            if role not in names:
                raise LoraEnsError(f"{sheet.name} has no column left for the {role}. Pass --{role}_column.")
        for name in names.values():
            sheet.column(Need([name]))
        for number, row in enumerate(sheet.rows(), 1):
            example = _example({role: row.get(name) for role, name in names.items()}, f"Example {number}")
            if example.answers == NO_ANSWER and not unanswered:
                raise _empty_answer(f"Example {number}")
            yield example

    def read(self, source: str | os.PathLike[str], *, labelled: bool) -> list[Example]:
        sheet = self.open(source, labelled=labelled)
        if labelled and not sheet.size:
            raise LoraEnsError(
                f"{source} holds no examples. At least one, with a prompt and an answer, is needed."
            )
        return _as_a_whole(list(self.examples(sheet, labelled=labelled, unanswered=True)))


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
    rows = with_label_names(source, features if isinstance(features, Mapping) else None)
    examples = [
        _example(_cells(row, f"Example {number}", labelled), f"Example {number}")
        for number, row in enumerate(rows, 1)
    ]
    if labelled and not examples:
        raise LoraEnsError("There are no examples. At least one, with a prompt and an answer, is needed.")
    return _as_a_whole(examples)


@lru_cache(16)
def _headings(keys: tuple[Any, ...], labelled: bool) -> dict[str, Any]:
    return Columns().headings(by_key(keys), labelled)


def _cells(row: Any, where: str, labelled: bool) -> dict[str, Any]:
    """A row's cells, by role."""
    if isinstance(row, Example):
        row = {"prompt": row.prompt, "answer": row.answers, "context": row.typed_context or row.context}
    elif isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise LoraEnsError(f"{where} is a {type(row).__name__}; it must be a dict with a 'prompt'.")
    cells = {role: row[name] for role, name in _headings(tuple(row), labelled).items()}
    for name in ("prompt", "answer") if labelled else ("prompt",):
        if name not in cells:
            raise LoraEnsError(f"{where} has no {name!r}; it has {', '.join(map(repr, row))}.")
    return cells


def _example(cells: dict[str, Any], where: str) -> Example:
    prompt = as_text(cells["prompt"], f"{where}'s prompt")
    if not prompt.strip():
        raise LoraEnsError(f"{where} has an empty prompt. Fill it in or leave the row out.")
    if as_text(cells.get("system"), f"{where}'s system prompt").strip():
        raise LoraEnsError(
            f"{where} has a system prompt, which would not be read. Give it as the context or as part of the "
            "prompt or, if it is no instruction, rename its column."
        )
    answers: tuple[str, ...] = ()
    if "answer" in cells:
        golds = cells["answer"]
        if isinstance(golds, Mapping):  # as SQuAD has them on the Hub
            golds = golds.get("text", golds)
        golds = golds if isinstance(golds, list | tuple | np.ndarray) else [golds]
        answers = tuple(text for gold in golds if (text := as_text(gold, f"{where}'s answer")).strip())
        answers = answers or NO_ANSWER
    context = as_text(typed := cells.get("context"), f"{where}'s context")
    if answers == NO_ANSWER and not context.strip():
        raise _empty_answer(where)
    changed = isinstance(typed, str) and typed != context
    return Example(str(prompt), answers, str(context), typed_context=str(typed) if changed else "")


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


def grouped[T](items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def sample(examples: Sequence[Example], limit: int | None, *seed: object) -> list[Example]:
    """`limit` examples, drawn a group at a time. A smaller sample is the start of a larger one."""
    groups = grouped(examples, lambda example: example.group)
    return [example for index in stream(*seed).permutation(len(groups)) for example in groups[index]][:limit]
