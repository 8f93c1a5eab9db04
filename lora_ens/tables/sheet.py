"""A table that has been checked, and whose rows can be read any number of times."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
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
    return " ".join(str(name).split()).casefold()


class Need(NamedTuple):
    """A column that goes by one of these names, in any letter case. Earlier names win."""

    names: Sequence[str]
    hint: str = ""

    def among(self, columns: Iterable[Any]) -> Any:
        by_key = {column_key(column): column for column in columns}
        return next((by_key[key] for key in map(column_key, self.names) if key in by_key), None)

    def require(self, columns: Sequence[Any], where: str) -> Any:
        if (found := self.among(columns)) is None:
            message = f"{where} has no column {self.names[0]!r}; it has {listed(columns)}. {self.hint}"
            raise LoraEnsError(message.strip())
        return found


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: list[str]
    size: int
    rows: Callable[[], Iterator[Row]]
    separator: str | None = None  # of a text file
