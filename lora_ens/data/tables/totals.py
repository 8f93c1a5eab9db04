"""Rows that sum up other rows. Taken for examples, they would dwarf the rest."""

import re
from collections.abc import Sequence
from itertools import islice

import numpy as np

from lora_ens.data.tables.sheet import Row

_WORDS = "(grand |sub-? ?)?totals?|sum|average|mean|summe|gesamt|totale|totaal|suma|итого|合计|合計"
_LABEL = re.compile(rf"(\w+ ){{0,2}}({_WORDS})( \w+){{0,2}}:?", re.IGNORECASE)
_ALONE = re.compile(rf"({_WORDS}):?", re.IGNORECASE)
LABEL_PLACES = 3  # a label is among a row's first filled cells
MIN_ROWS_SUMMED = 4  # by a last row that has no label
ROUNDING = 0.002


def label_of(row: Row) -> str:
    """Such as Total; empty for most rows."""
    cells = islice((cell for cell in row.values() if cell not in (None, "")), LABEL_PLACES)
    return next((own for own in cells if isinstance(own, str) and _LABEL.fullmatch(own.strip())), "").strip()


def total_rows(labels: Sequence[str], numbers: np.ndarray) -> list[int]:
    """`numbers` is [rows, columns]. A label alone is not enough: Total may be a category like any other."""
    plain = np.array([not label for label in labels])
    if plain.sum() < 2:
        return []
    sums, last = np.nansum(numbers[plain], axis=0), len(labels) - 1
    means = sums / np.isfinite(numbers[plain]).sum(axis=0).clip(min=1)

    def share_equal(row: int, *expected: np.ndarray) -> float:
        filled = np.nan_to_num(numbers[row]) != 0
        equal = np.isclose(numbers[row], expected, ROUNDING, 0).any(axis=0)
        return (equal & filled).sum() / max(1, filled.sum())

    found, start = [], 0
    for row in np.flatnonzero(~plain).tolist():
        section = [np.nansum(numbers[start:row], axis=0)] * (row - start > 1)
        closes = not plain[row:].any() and _ALONE.fullmatch(labels[row]) and labels.count(labels[row]) == 1
        if closes or share_equal(row, sums, means, *section) > 0.5:
            found.append(row)
        start = row + 1
    if plain[last] and last >= MIN_ROWS_SUMMED and share_equal(last, sums - numbers[last]) == 1:
        found.append(last)
    return found
