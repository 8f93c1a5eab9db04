"""Tables that are grids of cells with a header somewhere near the top: separated text, and workbooks."""

import csv
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from lora_ens.errors import LoraEnsError
from lora_ens.tables.sheet import Need, Row, Sheet, column_key

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
MAX_ROWS_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 10_000_000
MAX_WORKBOOK_BYTES = 2**30  # unpacked

Grid = Callable[[], Iterator[list[Any]]]


class _Header(NamedTuple):
    met: int  # how many of the needed columns it names
    filled: int
    above: int
    cells: list[Any]


def _filled(cell: Any) -> bool:
    return bool(str(cell).strip())


def _best_header(rows: Iterator[list[Any]], needs: Sequence[Need]) -> _Header:
    """The row that names most of what is needed. Of two such, a title is the shorter."""
    headers = [
        _Header(sum(need.among(cells) is not None for need in needs), sum(map(_filled, cells)), above, cells)
        for above, cells in enumerate(islice(rows, MAX_ROWS_ABOVE_HEADER + 1))
    ]
    return max(headers, key=lambda header: header[:2], default=_Header(0, 0, 0, []))


def separated(path: Path, text: Callable[[], IO[str]], needs: Sequence[Need]) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))

    def grid(separator: str, **options: Any) -> Iterator[list[str]]:
        with text() as file:
            reader = csv.reader(file, delimiter=separator, **options)
            try:
                yield from reader
            except csv.Error as error:
                raise LoraEnsError(
                    f"Cannot read row {reader.line_num} of {path}: {error}. Check its quotes."
                ) from error

    headers = {
        separator: _best_header(grid(separator, skipinitialspace=True), needs) for separator in SEPARATORS
    }
    separator, header = max(headers.items(), key=lambda item: (*item[1][:2], len(item[1].cells)))
    if len(header.cells) == 1:  # nothing is separated, so a comma is text
        separator = NO_SEPARATOR
    # A header typed as "prompt, answer" shows that the space belongs to the separator.
    typed = next(islice(grid(separator), header.above, None), [])
    spaced = len(typed) > 1 and all(name.startswith(" ") for name in typed[1:])
    return _sheet(
        path, partial(grid, separator, skipinitialspace=spaced, strict=True), header, needs, separator
    )


def workbook(path: Path, needs: Sequence[Need]) -> Sheet:
    """The first worksheet that has the needed columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise LoraEnsError(f"{path} unpacks to more than 1 GB. Save it as CSV.")
        with CalamineWorkbook.from_path(path) as book:
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
    except (zipfile.BadZipFile, CalamineError) as error:
        raise LoraEnsError(f"{path} is not an xlsx workbook, or has a password: {error}") from error

    def grid(sheet: Any) -> Iterator[list[Any]]:
        for cells in sheet.iter_rows() if sheet.height else ():
            yield [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells]

    header, sheet = max(
        ((_best_header(grid(own), needs), own) for own in sheets), key=lambda pair: pair[0].met
    )
    return _sheet(path, partial(grid, sheet), header, needs, None)


def _sheet(path: Path, grid: Grid, header: _Header, needs: Sequence[Need], separator: str | None) -> Sheet:
    names = [str(cell).strip() for cell in header.cells]
    for need in needs:
        need.require([name for name in names if name], str(path))
    if repeated := [name for name, count in Counter(map(column_key, names)).items() if name and count > 1]:
        raise LoraEnsError(f"{path} has two columns named {repeated[0]!r}. Rename one.")

    def body() -> Iterator[list[Any]]:
        for number, cells in islice(enumerate(grid(), 1), header.above + 1, None):
            if any(map(_filled, cells[len(names) :])):
                raise LoraEnsError(
                    f"Row {number} of {path} has {len(cells)} cells under {len(names)} headings. "
                    f"Put quotes around text that holds {separator!r}."
                )
            if any(map(_filled, cells)):
                yield cells + [""] * (len(names) - len(cells))

    size, unused = 0, {index for index, name in enumerate(names) if not name}
    for cells in body():
        size += 1
        unused -= {index for index in unused if _filled(cells[index])}
    columns = {index: name or f"Unnamed: {index}" for index, name in enumerate(names) if index not in unused}

    def rows() -> Iterator[Row]:
        return ({name: cells[index] for index, name in columns.items()} for cells in body())

    return Sheet(str(path), list(columns.values()), size, rows, separator)
