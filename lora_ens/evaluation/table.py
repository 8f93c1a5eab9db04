"""A table of results, for a terminal or a page."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table
from rich.console import Console, Group
from rich.text import Text

from lora_ens.confidence import Array
from lora_ens.evaluation.metrics import Estimate

Cell = str | int | Estimate

PIPED_WIDTH = 240


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    detail: bool = False  # long: folded on the page, and not printed

    def as_dict(self) -> dict[str, dict[str, Any]]:
        """By each row's first cell, then by column."""

        def plain(cell: Cell) -> Any:
            return (
                (None if math.isnan(cell.value) else cell._asdict()) if isinstance(cell, Estimate) else cell
            )

        return {str(row[0]): dict(zip(self.header[1:], map(plain, row[1:]))) for row in self.rows}


def paired_cells(metrics: Iterable[Array], baselines: Iterable[Array]) -> list[Cell]:
    """Of each metric under `resamples`: its value, and its difference from the baseline's."""
    return [
        cell for own, base in zip(metrics, baselines) for cell in (f"{own[0]:.3f}", Estimate.of(own - base))
    ]


def cell_parts(cell: Cell) -> tuple[str, str]:
    """The value and its interval, as text."""
    if not isinstance(cell, Estimate):
        return str(cell), ""
    if math.isnan(cell.value):
        return "n/a", ""
    value, low, high = (f"{number:z.3f}" for number in cell)
    return value, "" if low == high else f"[{low}, {high}]"


def rendered(table: Table) -> Group:
    """As Markdown, which reads well in a terminal and pastes into a document."""
    grid = rich.table.Table(*table.header, box=rich.box.MARKDOWN)
    for row in table.rows:
        grid.add_row(*(Text(" ".join(cell_parts(cell)).strip()) for cell in row))
    return Group(Text(table.title, "bold"), Text(table.note), grid)


def print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        if not table.detail:
            wide_console().print(rendered(table))


def wide_console() -> Console:
    """Piped output is not wrapped to a terminal's width."""
    console = Console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console
