"""Dividing examples so that those which depend on each other stay on one side."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_ens.data.example import Example, grouped
from lora_ens.data.examples import read_examples
from lora_ens.data.seeds import stream
from lora_ens.settings import require_number

VALIDATION_SHARE = 0.2
MIN_VALIDATION, MAX_VALIDATION = 30, 500


class Split(NamedTuple):
    kept: list[int]  # the indices of the examples to train on
    held_out: list[Example]
    why_none: str = "fit had no validation examples."


def numbered(texts: Iterable[str]) -> NDArray[np.int64]:
    numbers: dict[str, int] = {}
    return np.array(
        [numbers.setdefault(" ".join(own.casefold().split()), len(numbers)) for own in texts], int
    )


def groups_of(examples: Sequence[Example]) -> NDArray[np.int64]:
    """A number for each context or, without one, each prompt. A context that all share is no group."""
    groups = numbered(example.group for example in examples)
    return groups if groups.any() else numbered(example.prompt for example in examples)


def folds_of(examples: Sequence[Example], count: int) -> NDArray[np.int64]:
    groups = groups_of(examples)
    return stream("folds").permutation(groups.max() + 1)[groups] % count


def split_validation(
    examples: Sequence[Example], validation: Any, eligible: Collection[int] | None = None
) -> Split:
    """Set aside whole groups of `eligible` examples: a given share or, for "auto", enough to calibrate on."""
    indices = range(len(examples))
    if isinstance(validation, float):
        require_number("validation", validation, 0, 0.9)
        count = int(len(examples) * validation)
        fewest = max(1, min(MIN_VALIDATION, count // 2))
    elif isinstance(validation, str) and validation == "auto":
        count, fewest = min(MAX_VALIDATION, int(len(examples) * VALIDATION_SHARE)), MIN_VALIDATION
    else:
        return Split(list(indices), [] if validation is None else read_examples(validation, labelled=True))
    # Where contexts are too few to spare one, they are fixed documents, and new prompts are what varies.
    by_context = groups_of(examples)
    few_contexts = by_context.max() + 1 < 1 / VALIDATION_SHARE
    for numbers in [by_context, *[numbered(example.prompt for example in examples)] * bool(few_contexts)]:
        groups, held_out = grouped(indices, numbers.tolist().__getitem__), set[int]()
        for number in stream("validation").permutation(len(groups)):
            allowed = eligible is None or all(index in eligible for index in groups[number])
            if allowed and len(held_out) + len(groups[number]) <= count:
                held_out.update(groups[number])
        if len(held_out) >= fewest:
            return Split([n for n in indices if n not in held_out], [examples[n] for n in sorted(held_out)])
    cause = "examples that repeat a prompt or context stay together, and those trained on before cannot serve"
    if count < fewest:
        cause = f"its share of {len(examples):,} is {count}"
    return Split(list(indices), [], f"fit could not set {fewest} examples aside: {cause}.")
