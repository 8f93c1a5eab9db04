"""A table that has been checked, and whose rows can be read any number of times."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lora_ens.errors import LoraEnsError, listed

Row = dict[str, Any]


class Misread(Exception):
    """Its arguments are a cell's text and what is wrong with it. The caller knows the column and the row."""


class Numeral(str):
    """A JSON number, as it was typed."""

    def number(self) -> int | float:
        return int(self) if self.lstrip("-").isdigit() else float(self)


def plain(cell: Any) -> Any:
    """With numerals as numbers, at any depth."""
    if isinstance(cell, dict):
        return {name: plain(value) for name, value in cell.items()}
    if isinstance(cell, list):
        return [plain(value) for value in cell]
    return cell.number() if isinstance(cell, Numeral) else cell


def column_key(name: object) -> str:
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def by_key(columns: Iterable[Any]) -> dict[str, Any]:
    return {column_key(column): column for column in columns}


def is_saved_index(name: object) -> bool:
    """Whether this is what pandas calls its row numbers, in a CSV or a Parquet file."""
    return bool(re.fullmatch(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", str(name)))


class Need(NamedTuple):
    """A column that goes by one of these names, in any letter case. Earlier names win."""

    names: Sequence[str]
    hint: str = ""
    optional: bool = False

    def among(self, keyed: dict[str, Any]) -> Any:
        """`keyed` comes from `by_key`."""
        return next((keyed[key] for key in map(column_key, self.names) if key in keyed), None)

    def require(self, keyed: dict[str, Any], where: str, advice: str = "") -> Any:
        if (found := self.among(keyed)) is None and not self.optional:
            message = f"{where} has no column {self.names[0]!r}; it has {listed(keyed.values())}."
            raise LoraEnsError(" ".join(filter(None, [message, self.hint, advice])))
        return found


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: list[str]
    size: int
    rows: Callable[[], Iterator[Row]]
    separator: str | None = None  # of a text file
    repeated: Collection[str] = ()  # the keys of headings that the file has more than once

    @cached_property
    def keyed(self) -> dict[str, Any]:
        return by_key(self.columns)

    def column(self, need: Need) -> Any:
        """The heading of a column that is about to be used. None if it is optional and absent."""
        found = need.require(self.keyed, self.name)
        if found is not None and column_key(found) in self.repeated:
            raise LoraEnsError(f"{self.name} has two columns named {found!r}. Rename one.")
        return found
