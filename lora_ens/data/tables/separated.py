"""CSV, and its like with other separators."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from lora_ens.data.tables.formulas import unguarded
from lora_ens.data.tables.grids import Header, find_header, sheet_of
from lora_ens.data.tables.sheet import Need, Sheet
from lora_ens.data.tables.source import Source
from lora_ens.errors import LoraEnsError

SEPARATORS = "\t,;|"
NO_SEPARATOR = "\x1f"
MAX_CELL_CHARACTERS = 10_000_000


def read_separated(source: Source, needs: Sequence[Need]) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))

    def top(separator: str, **options: Any) -> Iterator[list[str]]:
        with source.text() as file, suppress(csv.Error):
            yield from csv.reader(file, delimiter=separator, **options)

    def merit(separator: str) -> tuple[int, ...]:
        own = headers[separator]
        return own.met, not own.met and own.regular, own.reach, len(own.cells)

    headers = {own: find_header(top(own, skipinitialspace=True), needs) for own in SEPARATORS}
    header = headers[separator := max(headers, key=merit)]
    if len(header.cells) == 1:  # nothing is separated, so a comma is text
        separator = NO_SEPARATOR
    # A header typed as "prompt, answer" shows that the space belongs to the separator.
    typed = next(islice(top(separator), header.above, None), [])
    options: dict[str, Any] = {
        "delimiter": separator,
        "skipinitialspace": len(typed) > 1 and all(name.startswith(" ") for name in typed[1:]),
    }
    if separator == "\t" and _is_unquoted(source, header):
        options["quoting"] = csv.QUOTE_NONE

    def grid() -> Iterator[list[str]]:
        with source.text() as file:
            for number, (cells, lines) in enumerate(_records(file, **options), 1):
                if isinstance(cells, csv.Error):
                    if len(lines) > 1 or "expected after" not in str(cells):
                        raise LoraEnsError(
                            f"Cannot read row {number} of {source.path}: {cells}. Check its quotes."
                        )
                    cells = _typed_cells(lines[0], separator, options["skipinitialspace"])
                yield [unguarded(cell) if cell.startswith("'") else cell for cell in cells]

    return sheet_of(str(source.path), grid, header, needs, separator)


def _records(file: Iterable[str], **options: Any) -> Iterator[tuple[list[str] | csv.Error, list[str]]]:
    """Each record, or what is wrong with it, with the lines that it took."""
    lines: list[str] = []

    def noted(line: str) -> str:
        lines.append(line)
        return line

    reader = csv.reader(map(noted, file), strict=True, **options)
    while True:
        try:
            for cells in reader:
                yield cells, lines
                lines.clear()
            return
        except csv.Error as error:
            yield error, lines
            lines.clear()


def _is_unquoted(source: Source, header: Header) -> bool:
    """Many programs write TSV with quotes as plain text. Taken as quoting, those swallow whole rows."""

    def is_row(line: str) -> bool:
        return header.reach <= line.count("\t") + 1 <= len(header.cells)

    with source.text() as file:
        return any(
            is_row(lines[0]) and (isinstance(cells, csv.Error) or (len(lines) > 1 and is_row(lines[-1])))
            for cells, lines in _records(file, delimiter="\t")
        )


def _typed_cells(line: str, separator: str, spaced: bool) -> list[str]:
    """A line such as `"Emma" is a novel,yes`. Quotes are text unless they enclose a whole cell."""
    end = re.escape(separator)
    cell = rf'{end}{" *" * spaced}(?:"((?:[^"]|"")*+)"(?={end}|$)|([^{end}]*))'
    return [
        quoted.replace('""', '"') or bare for quoted, bare in re.findall(cell, separator + line.rstrip("\n"))
    ]
