"""Examples, from whatever form a user holds them in."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from numbers import Number
from typing import Any, TypeVar

import numpy as np

from lora_ens.config import Settings, require_number
from lora_ens.errors import LoraEnsError
from lora_ens.seeds import stream
from lora_ens.tables.reading import open_table
from lora_ens.tables.sheet import Need, Sheet

T = TypeVar("T")

USUAL_NAMES = {
    "prompt": ("prompt", "question"),
    "answer": ("answer", "answers", "completion", "label"),
    "context": ("context",),
}
VALIDATION_SHARE = 0.2
MIN_VALIDATION, MAX_VALIDATION = 30, 500


@dataclass(frozen=True)
class Example:
    """A prompt with its context and gold answers. Training uses the first answer."""

    prompt: str
    answers: tuple[str, ...] = ()
    context: str = ""
    kind: str = ""  # a task's own label, such as an article or a difficulty

    @property
    def group(self) -> str:
        """Examples of one group are not independent, so they are split and resampled together."""
        return self.context or self.prompt


@dataclass(frozen=True)
class Columns(Settings):
    """Where a table keeps its examples. Names match in any letter case.

    Args:
        prompt_column: Default: prompt, or else question.
        answer_column: Default: answer, or else answers, completion or label.
        context_column: Default: context, if there is one.
    """

    prompt_column: str | None = None
    answer_column: str | None = None
    context_column: str | None = None

    def need(self, role: str) -> Need:
        given = getattr(self, f"{role}_column")
        return Need([given] if given else USUAL_NAMES[role], f"Name it with --{role}_column, or rename it.")

    def open(self, source: str | os.PathLike[str], *, labelled: bool) -> Sheet:
        roles = ["prompt", *["answer"] * labelled, *["context"] * bool(self.context_column)]
        return open_table(source, [self.need(role) for role in roles])

    def examples(self, sheet: Sheet, *, labelled: bool) -> Iterator[Example]:
        names = {role: self.need(role).among(sheet.columns) for role in USUAL_NAMES}
        for number, row in enumerate(sheet.rows(), 1):
            yield _example(
                {role: row.get(name) for role, name in names.items()}, f"Example {number}", labelled
            )

    def read(self, source: str | os.PathLike[str], *, labelled: bool) -> list[Example]:
        sheet = self.open(source, labelled=labelled)
        if labelled and not sheet.size:
            raise LoraEnsError(
                f"{source} holds no examples. At least one, with a prompt and an answer, is needed."
            )
        return list(self.examples(sheet, labelled=labelled))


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
    examples = [_example(row, f"Example {number}", labelled) for number, row in enumerate(source, 1)]
    if labelled and not examples:
        raise LoraEnsError("There are no examples. At least one, with a prompt and an answer, is needed.")
    return examples


def _example(row: Any, where: str, labelled: bool) -> Example:
    if isinstance(row, Example):
        row = {"prompt": row.prompt, "answer": row.answers, "context": row.context}
    elif isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise LoraEnsError(f"{where} is a {type(row).__name__}; it must be a dict with a 'prompt'.")
    found = {role: Need(names).among(row) for role, names in USUAL_NAMES.items()}
    cells = {role: row[name] for role, name in found.items() if name is not None}
    for name in ("prompt", "answer") if labelled else ("prompt",):
        if name not in cells:
            raise LoraEnsError(f"{where} has no {name!r}; it has {', '.join(map(repr, row))}.")
    prompt = as_text(cells["prompt"], f"{where}'s prompt")
    if not prompt.strip():
        raise LoraEnsError(f"{where} has an empty prompt. Fill it in or leave the row out.")
    answers: tuple[str, ...] = ()
    if labelled:
        golds = cells["answer"]
        if isinstance(golds, Mapping):  # as SQuAD has them on the Hub
            golds = golds.get("text", golds)
        golds = golds if isinstance(golds, list | tuple | np.ndarray) else [golds]
        answers = tuple(text for gold in golds if (text := as_text(gold, f"{where}'s answer")).strip())
        if not answers:
            raise LoraEnsError(f"{where} has an empty answer. Fill it in or leave the row out.")
    return Example(prompt, answers, as_text(cells.get("context"), f"{where}'s context"))


def as_text(value: Any, where: str) -> str:
    if not (value is None or isinstance(value, str | Number | np.bool_ | date | time)):
        raise LoraEnsError(f"{where} is a {type(value).__name__}; it must be text.")
    text = "" if value is None or value != value else str(value)  # NaN is how tables mark a gap
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LoraEnsError(f"{where} holds a broken character at position {error.start}.") from error
    return text


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def sample(examples: Sequence[Example], limit: int | None, *seed: object) -> list[Example]:
    """`limit` examples, drawn a group at a time. A smaller sample is the start of a larger one."""
    groups = grouped(examples, lambda example: example.group)
    return [example for index in stream(*seed).permutation(len(groups)) for example in groups[index]][:limit]


def split_validation(
    examples: Sequence[Example], validation: Any, eligible: Collection[int] | None = None
) -> tuple[list[int], list[Example]]:
    """The indices of the examples to train on, and the examples to calibrate on.

    "auto" sets aside whole contexts or, where there is none, all copies of a prompt. Where that would
    give too few to calibrate on, it sets none aside. A number sets that share aside. Only `eligible`
    examples are taken.
    """
    indices = range(len(examples))
    if isinstance(validation, float):
        require_number("validation", validation, 0, 0.9)
        count = int(len(examples) * validation)
    elif isinstance(validation, str) and validation == "auto":
        count = min(MAX_VALIDATION, int(len(examples) * VALIDATION_SHARE))
    else:
        return list(indices), [] if validation is None else read_examples(validation, labelled=True)
    groups = grouped(indices, lambda index: " ".join(examples[index].group.casefold().split()))
    held_out: set[int] = set()
    for number in stream("validation").permutation(len(groups)):
        allowed = eligible is None or all(index in eligible for index in groups[number])
        if allowed and len(held_out) + len(groups[number]) <= count:
            held_out.update(groups[number])
    if len(held_out) < MIN_VALIDATION:
        held_out.clear()
    return [n for n in indices if n not in held_out], [examples[n] for n in sorted(held_out)]
