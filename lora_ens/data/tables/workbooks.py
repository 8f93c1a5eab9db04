"""Workbooks, read as they look when they are opened."""

import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lora_ens.data.tables.grids import Cells, find_header, sheet_of
from lora_ens.data.tables.sheet import Need, Sheet
from lora_ens.errors import LoraEnsError

MAX_WORKBOOK_BYTES = 2**30  # unpacked


def read_workbook(path: Path, needs: Sequence[Need]) -> Sheet:
    """The first visible worksheet that has the needed columns."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise LoraEnsError(f"{path} unpacks to more than 1 GB. Save it as CSV.")
        with CalamineWorkbook.from_path(path) as book:
            sheets = [
                book.get_sheet_by_name(own.name, load_merged_cells=True)
                for own in book.sheets_metadata
                if (own.typ, own.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            ]
    except (zipfile.BadZipFile, CalamineError) as error:
        raise LoraEnsError(f"{path} is not an xlsx workbook, or has a password: {error}") from error
    if not sheets:
        raise LoraEnsError(f"{path} has no visible worksheet.")
    header, sheet = max(((find_header(_grid(own), needs), own) for own in sheets), key=lambda own: own[0].met)
    return sheet_of(str(path), partial(_grid, sheet), header, needs, None)


def _grid(sheet: Any) -> Iterator[Cells]:
    """A value that is merged down several rows stands in each."""
    if not sheet.height:
        return
    starting: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if 0 <= left - sheet.start[1] < sheet.width:
            starting.setdefault(top, []).append((left - sheet.start[1], bottom))
    merged: dict[int, tuple[Any, int]] = {}  # by column: the value, and its last row
    for number, row in enumerate(sheet.iter_rows()):
        cells = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        merged = {place: own for place, own in merged.items() if own[1] >= number}
        merged |= {place: (cells[place], bottom) for place, bottom in starting.get(number, ())}
        for place, (value, _) in merged.items():
            cells[place] = value
        yield cells
