"""From a table's cells to a frame of numbers, dates, sequences and text, for boosting."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lora_ens.data.tables.dates import looks_like_date, read_dates
from lora_ens.data.tables.numbers import Numbers
from lora_ens.data.tables.reading import open_table
from lora_ens.data.tables.sheet import Misread, Need, Sheet, plain
from lora_ens.data.tables.totals import label_of, total_rows
from lora_ens.errors import LoraEnsError, listed
from lora_ens.settings import Spelling

logger = logging.getLogger(__name__)

GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."}


def _untyped(cell: Any) -> Any:
    return cell.isoformat() if isinstance(cell, time) else cell


class _Column:
    def __init__(self, cells: Sequence[Any], kind: str | None) -> None:
        self.cells = [
            cell if kind == "category" and isinstance(cell, str) else _untyped(plain(cell)) for cell in cells
        ]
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

    def rough_numbers(self) -> list[float]:
        """Under the mark that reads most, with NaN for any other cell."""
        read = max(self.numbers.readings.values(), key=len)
        cells = (read.get(cell) if isinstance(cell, str) else cell for cell in self.cells)
        return [float(cell) if isinstance(cell, int | float) else np.nan for cell in cells]

    def values(self, spelling: Spelling, shown: str | None) -> pd.Series:
        if self.kind == "number":
            if self.numbers.unit == "%" and any(cell and isinstance(cell, Number) for cell in self.cells):
                raise Misread(next(iter(self.texts)), "as text among numbers. Give the column one format.")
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


class Values(NamedTuple):
    frame: pd.DataFrame  # with 5% as 5
    percent: list[str]  # the columns that were written with a percent sign

    def fractions(self) -> pd.DataFrame:
        """With 5% as 0.05, as a workbook holds it."""
        return self.frame.assign(**{name: self.frame[name] / 100 for name in self.percent})


def read_values(
    sheet: Sheet, kinds: Mapping[str, str | None], spelling: Spelling, first: int = 1, *, totals: bool = True
) -> Values:
    """The named columns, each as its kind (number, date or category) or, for None, as what it holds.

    Without `totals`, rows that sum up others are left out.
    """
    exact = set(sheet.columns) if not sheet.repeated else ()
    found = [name if name in exact else sheet.column(Need([name])) for name in kinds]
    rows, labels = [], []
    for row in sheet.rows():
        rows.append([row.get(name) for name in found])
        labels.append("" if totals else label_of(row))
    if not rows:
        raise LoraEnsError(f"{sheet.name} has no rows under its header.")
    columns, left_out = list(map(_Column, zip(*rows), kinds.values())), []
    if not totals:
        numbers = [column.rough_numbers() for column in columns if column.kind == "number"]
        left_out = total_rows(labels, np.array(numbers).reshape(-1, len(rows)).T)
    if left_out:
        named = listed(f"{labels[n] or 'no label'}, data row {n + first}" for n in left_out)
        logger.warning("Leaving out the totals of %s: %s.", sheet.name, named)
        for index in left_out:
            rows[index] = [None] * len(found)
        columns = list(map(_Column, zip(*rows), kinds.values()))
    shown, values = _shown_mark(sheet, columns), {}
    for name, column in zip(kinds, columns):
        try:
            values[name] = column.values(spelling, shown)
        except Misread as misread:
            text, fault = misread.args
            number = column.cells.index(text) + first
            raise LoraEnsError(
                f"Column {name!r} of {sheet.name} has {text[:40]!r} in data row {number}, {fault}"
            ) from None
    percent = [name for name, own in zip(kinds, columns) if (own.kind, own.numbers.unit) == ("number", "%")]
    return Values(pd.DataFrame(values).drop(index=left_out), percent)


def read_frame(path: Path, kinds: Mapping[str, str | None], others: bool = False) -> pd.DataFrame:
    """With `others`, every column, in the file's order."""
    sheet = open_table(path, [Need([name]) for name in kinds])
    found = {sheet.column(Need([name])): kind for name, kind in kinds.items()}
    return read_values(
        sheet, dict.fromkeys(sheet.columns) | found if others else kinds, Spelling()
    ).fractions()
