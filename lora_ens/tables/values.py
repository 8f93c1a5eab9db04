"""From a table's cells to a frame of numbers, dates, sequences and text, for boosting."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any

import pandas as pd

from lora_ens.config import Spelling
from lora_ens.errors import LoraEnsError
from lora_ens.tables.dates import looks_like_date, read_dates
from lora_ens.tables.numbers import Numbers
from lora_ens.tables.reading import open_table
from lora_ens.tables.sheet import Misread, Need, Sheet, plain

GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."}


class _Column:
    def __init__(self, cells: Sequence[Any], kind: str | None) -> None:
        self.cells = [cell if kind == "category" and isinstance(cell, str) else plain(cell) for cell in cells]
        texts = (cell for cell in self.cells if isinstance(cell, str) and cell.strip().lower() not in GAPS)
        self.texts = dict.fromkeys(texts)
        self.numbers = Numbers(self.texts if kind in (None, "number") else ())
        self.kind = kind or self._apparent_kind()

    def _apparent_kind(self) -> str:
        """If most cells are numbers or dates, the others are faults, not signs of a category."""
        typed = [cell for cell in self.cells if cell is not None and not isinstance(cell, str)]
        texts = [cell for cell in self.cells if isinstance(cell, str) and cell in self.texts]
        for kind, cls, fits in (
            ("number", Number, self.numbers.__contains__),
            ("date", date, looks_like_date),
        ):
            found = sum(isinstance(cell, cls) for cell in typed) + sum(map(fits, texts))
            if 2 * found > len(typed) + len(texts) or not (typed or texts):
                return kind
        return "category"

    def values(self, spelling: Spelling, shown: str | None) -> pd.Series:
        if self.kind == "number":
            series = self._with(self.numbers.read(spelling.decimal, shown))
            return series.astype(float) if all(isinstance(own, Number) for own in series.dropna()) else series
        if self.kind == "date":
            return self._with(read_dates(list(self.texts), spelling.day_first))
        with suppress(ValueError, RecursionError):
            if self.texts and all(text.lstrip().startswith("[") for text in self.texts):
                return self._with({text: json.loads(text) for text in self.texts})
        return pd.Series(self.cells, dtype=object)

    def _with(self, read: Mapping[str, Any]) -> pd.Series:
        return pd.Series(
            [read.get(cell) if isinstance(cell, str) else cell for cell in self.cells], dtype=object
        )


def _shown_mark(sheet: Sheet, columns: Sequence[_Column]) -> str | None:
    """The decimal mark of the columns that allow only one, if they agree."""
    numeric = [column for column in columns if column.kind == "number"]
    marks = {column.numbers.marks[0] for column in numeric if len(column.numbers.marks) == 1}
    # Where commas separate, or cells have types, a lone point is a decimal point.
    if sheet.separator in (",", None) and not any("," in text for column in numeric for text in column.texts):
        marks.add("point")
    return marks.pop() if len(marks) == 1 else None


def to_frame(
    sheet: Sheet, kinds: Mapping[str, str | None], spelling: Spelling, first: int = 1
) -> pd.DataFrame:
    """The named columns, each as its kind (number, date or category) or, for None, as what it holds."""
    exact = set(sheet.columns)
    found = [name if name in exact else Need([name]).require(sheet.columns, sheet.name) for name in kinds]
    if not (rows := [[row.get(name) for name in found] for row in sheet.rows()]):
        raise LoraEnsError(f"{sheet.name} has no rows under its header.")
    columns = list(map(_Column, zip(*rows), kinds.values()))
    shown, values = _shown_mark(sheet, columns), {}
    for name, column in zip(kinds, columns):
        try:
            values[name] = column.values(spelling, shown)
        except Misread as misread:
            text, fault = misread.args
            row = column.cells.index(text) + first
            raise LoraEnsError(
                f"Column {name!r} of {sheet.name} has {text[:40]!r} in data row {row}, {fault}"
            ) from None
    return pd.DataFrame(values)


def read_frame(path: Path, kinds: Mapping[str, str | None]) -> pd.DataFrame:
    return to_frame(open_table(path, [Need([name]) for name in kinds]), kinds, Spelling())
