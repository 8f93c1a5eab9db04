"""Writing rows in the format that a file's name asks for, a few at a time. No text becomes a formula."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time
from itertools import islice
from pathlib import Path
from typing import Any

from lora_ens.data.files import replacing, require_writable
from lora_ens.data.tables.formulas import guarded
from lora_ens.data.tables.sheet import Row, Sheet, column_key, plain
from lora_ens.errors import LoraEnsError, first_line

FORMATS = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
PARQUET_ROWS = 4096
XLSX_ROWS, XLSX_CHARACTERS = 1_048_575, 32_767

Rows = Callable[[], Iterable[Row]]


def require_output(path: Path, sheet: Sheet) -> None:
    """Raise now what would spoil the end of a long run."""
    if path.suffix.lower() not in FORMATS:
        raise LoraEnsError(f"Cannot write {path}: its name must end in {', '.join(FORMATS)}.")
    if path.exists() and Path(sheet.name).exists() and path.samefile(sheet.name):
        raise LoraEnsError(f"{path} is the input. Write to another file.")
    if path.is_dir():
        raise LoraEnsError(f"{path} is a folder. Name a file to write.")
    require_writable(path.parent)


def beside(sheet: Sheet, names: Iterable[str]) -> dict[str, str]:
    """A heading for each new column. One that the user already has gets the prefix model_."""
    taken, headings = sheet.keyed, {}
    for name in names:
        headings[name] = name
        while column_key(headings[name]) in taken:
            headings[name] = f"model_{headings[name]}"
    return headings


def write_beside(path: Path, sheet: Sheet, names: Sequence[str], added: Rows) -> None:
    """The sheet's rows and columns, and after each row the fields `names` of the next of `added`."""
    headings = beside(sheet, names)

    def rows() -> Iterator[Row]:
        for row, new in zip(sheet.rows(), added(), strict=True):
            yield row | {heading: new[name] for name, heading in headings.items()}

    write_table(path, [*sheet.columns, *headings.values()], rows)


def write_table(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with replacing(path) as partial:
        match path.suffix.lower():
            case ".csv" | ".tsv" as ending:
                with partial.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the mark
                    writer = csv.writer(file, delimiter="," if ending == ".csv" else "\t")
                    writer.writerow(map(_guarded, columns))
                    writer.writerows([_guarded(row.get(name)) for name in columns] for row in rows())
            case ".jsonl":
                with partial.open("w", encoding="utf-8") as file:
                    file.writelines(_json(row) + "\n" for row in rows())
            case ".json":
                with partial.open("w", encoding="utf-8") as file:
                    file.write("[")
                    file.writelines(f"{',' * bool(n)}\n{_json(row)}" for n, row in enumerate(rows()))
                    file.write("\n]\n")
            case ".xlsx":
                _workbook(partial, columns, rows)
            case _:
                _parquet(partial, columns, rows)


def _json(value: Any) -> str:
    value = plain(value)
    if isinstance(value, dict):  # JSON has no NaN
        value = {
            name: None if isinstance(cell, float) and cell != cell else cell for name, cell in value.items()
        }
    return json.dumps(value, ensure_ascii=False, default=str)


def _guarded(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        return _json(cell)
    if isinstance(cell, str):
        return guarded(cell)
    return None if cell != cell else cell


def _workbook(path: Path, columns: Sequence[str], rows: Rows) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    options = {"constant_memory": True, "nan_inf_to_errors": True, "remove_timezone": True}
    book = Workbook(str(path), options | {"default_date_format": "yyyy-mm-dd hh:mm:ss"})
    sheet = book.add_worksheet()

    def write(number: int, cells: Iterable[Any]) -> None:
        for index, cell in enumerate(map(plain, cells)):
            if cell is None or cell != cell or cell == "":
                continue
            if isinstance(cell, int | float | date | time) and not (
                isinstance(cell, int) and abs(cell) >= 10**15
            ):
                failed = sheet.write(number, index, cell)
            else:
                failed = sheet.write_string(
                    number, index, _json(cell) if isinstance(cell, list | dict) else str(cell)
                )
            if failed:
                raise OSError(
                    f"row {number} passes a workbook's limits of {XLSX_ROWS:,} rows and "
                    f"{XLSX_CHARACTERS:,} characters a cell. Write CSV instead."
                )

    try:
        with book:
            write(0, columns)
            for number, row in enumerate(rows(), 1):
                write(number, map(row.get, columns))
    except FileCreateError as error:
        raise OSError(first_line(error)) from error


def _parquet(path: Path, columns: Sequence[str], rows: Rows) -> None:
    """A first pass finds each column's type. One of mixed types is written as text."""
    import pyarrow as pa
    import pyarrow.parquet

    def batches() -> Iterator[dict[str, list[Any]]]:
        remaining = iter(rows())
        while batch := list(islice(remaining, PARQUET_ROWS)):
            yield {name: [plain(row.get(name)) for row in batch] for name in columns}

    types = {name: pa.schema({name: pa.null()}) for name in columns}
    for batch in batches():
        for name in list(types):
            try:
                own = pa.schema({name: pa.array(batch[name]).type})
                types[name] = pa.unify_schemas([types[name], own], promote_options="permissive")
            except (pa.ArrowException, OverflowError):
                del types[name]
    schema = pa.schema({name: types[name].types[0] if name in types else pa.string() for name in columns})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batches():
            texts = {
                name: [c if c is None else str(c) for c in batch[name]]
                for name in columns
                if name not in types
            }
            writer.write_table(pa.table(batch | texts, schema))
