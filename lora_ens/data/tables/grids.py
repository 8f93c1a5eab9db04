"""From a grid of cells, with a header somewhere near its top, to a sheet."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from statistics import median_low
from typing import Any, NamedTuple

from lora_ens.data.tables.numbers import Numbers
from lora_ens.data.tables.sheet import Need, Row, Sheet, by_key, column_key
from lora_ens.errors import LoraEnsError

MAX_ROWS_ABOVE_HEADER = 20
ROWS_COMPARED = 10  # below a row that may be the header
MAX_TITLE_LINES = 3  # directly above a header of one column, where a title looks like data
CODE_FENCE = "```"

Cells = list[Any]
Grid = Callable[[], Iterator[Cells]]


class Header(NamedTuple):
    met: int  # how many of the required columns it names
    reach: int  # its last filled cell's place
    regular: bool  # whether it has several cells, and the rows below have as many
    above: int
    cells: Cells


def _filled(cell: Any) -> bool:
    return bool(str(cell).strip())


def _reach(cells: Cells) -> int:
    return max((place for place, cell in enumerate(cells, 1) if _filled(cell)), default=0)


def _is_data(cells: Cells, above: Sequence[Cells], below: Sequence[Cells]) -> bool:
    """Whether a row goes on from rows like it, and heads no column of numbers."""
    reach, filled = _reach(cells), sum(map(_filled, cells))

    def alike(row: Cells) -> bool:
        return _reach(row) >= reach and sum(map(_filled, row)) >= filled - 1 and str(row[0])[:2] != "# "

    if len(list(takewhile(alike, reversed(above)))) <= (MAX_TITLE_LINES if reach == 1 else 0):
        return False
    for heading, *column in zip(map(str, cells), *(map(str, row) for row in below)):
        numbers = Numbers([heading, *column])
        if (
            _filled(heading)
            and heading not in numbers
            and 2 * sum(own in numbers for own in column) > len(column)
        ):
            return False
    return True


def find_header(rows: Iterable[Cells], needs: Sequence[Need]) -> Header:
    """The first row that names most of what is needed, unless it is a title, or data that has such a word."""
    top = list(islice(rows, MAX_ROWS_ABOVE_HEADER + 1 + ROWS_COMPARED))
    reaches, ranked = list(map(_reach, top)), []
    for above, cells in enumerate(top[: MAX_ROWS_ABOVE_HEADER + 1]):
        if not (reach := reaches[above]):
            continue
        below = [n for n in range(above + 1, len(top)) if reaches[n]][:ROWS_COMPARED]
        keyed = by_key(cells)
        named = [need for need in needs if need.among(keyed) is not None]
        if len(named) == 1 and _is_data(cells, top[:above], [top[n] for n in below]):
            named = []
        met = sum(not need.optional for need in named)
        is_title = reach < median_low([reaches[n] for n in below] or [0])
        regular = len(cells) > 1 and all(len(top[n]) == len(cells) for n in below)
        ranked.append(((met, not is_title, -above), Header(met, reach, regular, above, cells)))
    return max(ranked)[1] if ranked else Header(0, 0, False, 0, [])


def _distinct(names: Sequence[str]) -> list[str]:
    """As pandas names them: note, note.1, and Unnamed: 2."""
    taken, copies, distinct = set(), Counter[str](), []
    for index, name in enumerate(names):
        own = name = name or f"Unnamed: {index}"
        while column_key(own) in taken:
            copies[name] += 1
            own = f"{name}.{copies[name]}"
        taken.add(column_key(own))
        distinct.append(own)
    return distinct


def _keys(cells: Cells) -> tuple[str, ...]:
    return tuple(map(column_key, cells[: _reach(cells)]))


def sheet_of(name: str, grid: Grid, header: Header, needs: Sequence[Need], separator: str | None) -> Sheet:
    names = [str(cell).strip() for cell in header.cells]
    keyed, keys = by_key(filter(None, names)), _keys(names)
    for need in needs:
        need.require(
            keyed, name, "" if header.met or not keyed else "If that row is data, the header is missing."
        )
    # Files that were joined repeat their titles and headers. In one column, those could be data.
    opening = set(map(_keys, islice(grid(), header.above + 1)))
    skipped = opening - {()} if len(keyed) > 1 else set()
    if any(own and own[0].startswith(CODE_FENCE) for own in opening):
        skipped.add((CODE_FENCE,))
    starts = {*keys, *(own[0] for own in skipped)}

    def body() -> Iterator[Cells]:
        for number, cells in islice(enumerate(grid(), 1), header.above + 1, None):
            if not any(map(_filled, cells)):
                continue
            if column_key(cells[0]) in starts:
                if (own := _keys(cells)) in skipped:
                    continue
                if len(keyed) > 1 and sorted(own) == sorted(keys):
                    raise LoraEnsError(
                        f"Row {number} of {name} is a header with the columns in another order. "
                        "Give all rows one order."
                    )
            if any(map(_filled, cells[len(names) :])):
                raise LoraEnsError(
                    f"Row {number} of {name} has {len(cells)} cells under {len(names)} headings. "
                    f"Put quotes around text that holds {separator!r}."
                )
            yield cells + [""] * (len(names) - len(cells))

    size, unused = 0, {index for index, own in enumerate(names) if not own}
    for cells in body():
        size += 1
        unused -= {index for index in unused if _filled(cells[index])}
    columns = {index: own for index, own in enumerate(_distinct(names)) if index not in unused}

    def rows() -> Iterator[Row]:
        return ({own: cells[index] for index, own in columns.items()} for cells in body())

    repeated = {key for key, count in Counter(keys).items() if count > 1}
    return Sheet(name, list(columns.values()), size, rows, separator, repeated)
