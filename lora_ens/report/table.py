"""A table of results, for a terminal or a page."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from lora_ens.metrics import Estimate

Cell = str | int | Estimate

PIPED_WIDTH = 240


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    detail: bool = False  # long: folded on the page, and not printed


def cell_parts(cell: Cell) -> tuple[str, str]:
    """The value and its interval, as text."""
    if not isinstance(cell, Estimate):
        return str(cell), ""
    if math.isnan(cell.value):
        return "n/a", ""
    value, low, high = (f"{number:z.3f}" for number in cell)
    return value, "" if low == high else f"[{low}, {high}]"


def print_tables(tables: Iterable[Table]) -> None:
    """As Markdown, which reads well in a terminal and pastes into a document."""
    console = Console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    for table in tables:
        if table.detail:
            continue
        grid = rich.table.Table(*table.header, box=rich.box.MARKDOWN)
        for row in table.rows:
            grid.add_row(*(Text(" ".join(cell_parts(cell)).strip()) for cell in row))
        console.print(Text(table.title, "bold"), Text(table.note), grid, sep="\n")
