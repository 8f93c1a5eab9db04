"""From a table's text to numbers, dates and sequences, for boosting. What is in doubt is refused."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from lora_ens.config import Spelling
from lora_ens.errors import LoraEnsError
from lora_ens.tables.reading import open_table
from lora_ens.tables.sheet import Need, Sheet, plain

GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."}
MOSTLY = (
    0.5  # a column with over this share of numbers or dates is one of them, and its other cells are faults
)

_DIGITS = r"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+)(?:[{1}]\d*)?|[{1}]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = {".": re.compile(_DIGITS.format(",", ".")), ",": re.compile(_DIGITS.format(".", ","))}
_TIDY = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")
_DATE = re.compile(
    r"(\d{1,4}[-./ ](\d{1,2}|[a-z]{3,9})[-./ ]|[a-z]{3,9} \d{1,2},? )\d{1,4}([ T]\d\d?:.*)?", re.I
)


def _number(text: str, mark: str) -> float | None:
    text = text.translate(_TIDY).strip("$€£¥% ")
    text = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)  # as accountants write negatives
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(re.sub("[, ']" if mark == "." else "[. ']", "", text).replace(",", "."))


class _Column:
    def __init__(self, name: str, cells: list[Any], where: str, first: int) -> None:
        self.name, self.cells, self.where, self.first = name, cells, where, first
        texts = (cell for cell in cells if isinstance(cell, str) and cell.strip().lower() not in GAPS)
        self.texts = dict.fromkeys(texts)
        self.readings = {mark: {text: _number(text, mark) for text in self.texts} for mark in _NUMBER}
        self.marks = [mark for mark, own in self.readings.items() if None not in own.values()]

    def kind(self) -> str:
        numbers = {text for own in self.readings.values() for text, value in own.items() if value is not None}
        dates = {text for text in self.texts if _DATE.fullmatch(text.strip())}
        cells = [
            cell
            for cell in self.cells
            if cell is not None and (not isinstance(cell, str) or cell in self.texts)
        ]
        for kind, texts, attribute in (("number", numbers, "real"), ("date", dates, "year")):
            found = sum(
                cell in texts if isinstance(cell, str) else hasattr(cell, attribute) for cell in cells
            )
            if found > MOSTLY * len(cells) or not cells:
                return kind
        return "category"

    def _refuse(self, text: str, fault: str) -> LoraEnsError:
        row = self.cells.index(text) + self.first
        return LoraEnsError(
            f"Column {self.name!r} of {self.where} has {text[:40]!r} in data row {row}, {fault}"
        )

    def _with(self, values: Mapping[str, Any]) -> list[Any]:
        return [values.get(cell) if isinstance(cell, str) else cell for cell in self.cells]

    def numbers(self, chosen: str | None, shown: str | None) -> list[Any]:
        """`shown` is the decimal mark that the rest of the file uses."""
        marks = [mark for mark in self.marks if chosen in (None, mark)]
        if not marks:
            own = (
                self.readings[chosen]
                if chosen
                else min(self.readings.values(), key=lambda r: [*r.values()].count(None))
            )
            text = next(text for text, value in own.items() if value is None)
            raise self._refuse(
                text, "which is not a number like the others. Correct it, or pass --categories."
            )
        if len(marks) > 1 and not shown and self.readings["."] != self.readings[","]:
            text = next(
                text for text, value in self.readings["."].items() if value != self.readings[","][text]
            )
            raise self._refuse(
                text, "and its decimal mark is in doubt. Pass --decimal point or --decimal comma."
            )
        return self._with(self.readings[shown if shown in marks else marks[0]])

    def dates(self, day_first: bool | None) -> list[Any]:
        texts = pd.Series([text.strip() for text in self.texts], dtype=object)
        if texts.empty:
            return self._with({})
        if re.match(r"\d{4}\D", texts[0]):
            formats = ["ISO8601"]
        else:
            orders = (False, True) if day_first is None else (day_first,)
            with warnings.catch_warnings(action="ignore"):
                formats = [
                    own for first in orders if (own := guess_datetime_format(texts[0], dayfirst=first))
                ]
            formats += [own.replace("%B", "%b") for own in formats]  # May is both
        tried = [
            pd.to_datetime(texts, format=own, errors="coerce", utc=True) for own in formats or ["ISO8601"]
        ]
        if not (whole := [own for own in tried if own.notna().all()]):
            text = list(self.texts)[int(max(tried, key=lambda own: own.count()).isna().argmax())]
            raise self._refuse(
                text, "which cannot be read as a date like the others. Write dates as 2024-12-31."
            )
        if not all(whole[0].equals(own) for own in whole):
            fault = "where the day could be the month. Pass --day_first true or --day_first false."
            raise self._refuse(next(iter(self.texts)), fault)
        return self._with(dict(zip(self.texts, whole[0])))

    def others(self) -> list[Any]:
        """Text as it is, unless every cell is a JSON list."""
        try:
            if self.texts and all(text.lstrip().startswith("[") for text in self.texts):
                return self._with({text: json.loads(text) for text in self.texts})
        except (ValueError, RecursionError):
            pass
        return self.cells


def to_frame(
    sheet: Sheet, kinds: Mapping[str, str | None], spelling: Spelling, first: int = 1
) -> pd.DataFrame:
    """The named columns, each as its kind (number, date or category) or, for None, as what it holds."""
    found = [Need([name]).require(sheet.columns, sheet.name) for name in kinds]
    rows = [[row.get(name) for name in found] for row in sheet.rows()]
    if not rows:
        raise LoraEnsError(f"{sheet.name} has no rows under its header.")
    columns = [
        _Column(
            name,
            [cell if kinds[name] == "category" and isinstance(cell, str) else plain(cell) for cell in cells],
            sheet.name,
            first,
        )
        for name, cells in zip(kinds, zip(*rows))
    ]
    settled = {column.name: kinds[column.name] or column.kind() for column in columns}
    numeric = [column for column in columns if settled[column.name] == "number"]
    marks = {column.marks[0] for column in numeric if len(column.marks) == 1}
    # Where commas separate, or cells have types, a lone point is a decimal point.
    if sheet.separator in (",", None) and not any("," in text for column in numeric for text in column.texts):
        marks.add(".")
    shown, chosen = (
        marks.pop() if len(marks) == 1 else None,
        {"point": ".", "comma": ",", None: None}[spelling.decimal],
    )

    def values(column: _Column) -> pd.Series:
        if settled[column.name] == "number":
            numbers = pd.Series(column.numbers(chosen, shown), dtype=object)
            return numbers.astype(float) if all(hasattr(n, "real") for n in numbers.dropna()) else numbers
        return pd.Series(
            column.dates(spelling.day_first) if settled[column.name] == "date" else column.others(),
            dtype=object,
        )

    return pd.DataFrame({column.name: values(column) for column in columns})


def read_frame(path: Path, kinds: Mapping[str, str | None]) -> pd.DataFrame:
    return to_frame(open_table(path, [Need([name]) for name in kinds]), kinds, Spelling())
