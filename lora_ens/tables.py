"""Rows from a user's table file, with text exactly as typed."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from lora_ens.errors import LoraEnsError, first_line

Row = dict[str, Any]

# In order of preference. Left to judge which reading looks likeliest, the library misreads short files
# and prompts that are not prose.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 20


def column_key(name: object) -> str:
    return str(name).strip().lower()


def read_table(path: Path, columns: Sequence[str]) -> list[Row]:
    """Read a file that has `columns`, in any letter case."""
    try:
        match path.suffix.lower():
            case ".csv" | ".tsv" | ".txt":
                return list(_separated_rows(path, columns))
            case ".jsonl":
                return [_json(line, f"Line {n} of {path}") for n, line in _lines(path) if line.strip()]
            case ".json":
                return _json(_text(path), str(path))
            case ".parquet":
                import pyarrow.parquet

                return pyarrow.parquet.read_table(path).to_pylist()
    except LoraEnsError:
        raise
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise LoraEnsError(f"Cannot read {path}: {first_line(error)}") from error
    raise LoraEnsError(f"Cannot read {path}: its name must end in .csv, .tsv, .jsonl, .json or .parquet.")


def _text(path: Path) -> str:
    readings = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf)
    if not readings:
        raise LoraEnsError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return str(min(readings, key=lambda reading: ENCODINGS.index(reading.encoding)))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    return enumerate(io.StringIO(_text(path), newline=None), 1)


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_float=str, parse_int=str)
    except json.JSONDecodeError as error:
        raise LoraEnsError(f"{where} is not valid JSON: {error}.") from error


def _separated_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    text = _text(path)
    separator, above, header = _find_header(path, text, columns)
    # A header typed as "prompt, answer" shows that the space belongs to the separator.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    if repeated := [name for name, count in Counter(map(column_key, header)).items() if name and count > 1]:
        raise LoraEnsError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    for cells in islice(reader, above + 1, None):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise LoraEnsError(
                f"Line {reader.line_num} of {path} has {len(cells)} cells under {len(header)} headings. "
                f"Put quotes around text that holds {separator!r}."
            )
        if any(cell.strip() for cell in cells):
            yield dict(zip(header, cells))


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator under which a row names `columns`, the number of rows above it, and that row."""
    for separator in SEPARATORS:
        rows = csv.reader(io.StringIO(text, newline=None), delimiter=separator)
        for above, cells in enumerate(islice(rows, MAX_ROWS_ABOVE_HEADER + 1)):
            if set(columns) <= set(map(column_key, cells)):
                return separator, above, cells
    raise LoraEnsError(
        f"{path} has no header with the columns {' and '.join(map(repr, columns))}; "
        f"it begins {text.strip().partition(chr(10))[0][:80]!r}. Rename its columns."
    )
