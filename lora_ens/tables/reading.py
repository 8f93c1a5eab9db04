"""Opening a user's table, with text exactly as typed."""

import csv
import gzip
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from lora_ens.errors import LoraEnsError, first_line
from lora_ens.tables import grids, hub
from lora_ens.tables.sheet import Need, Numeral, Row, Sheet

# In order of preference. Left to judge which reading looks likeliest, the library misreads short files
# and prompts that are not prose.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
PARQUET_ROWS = 1024


def open_table(source: str | os.PathLike[str], needs: Sequence[Need]) -> Sheet:
    """Read through a file or Hub data set once, so that a fault in it shows before any work is done."""
    if (name := str(source)).startswith(hub.PREFIX):
        return _records(name, hub.rows(name), needs)
    path = Path(source)
    try:
        match Path(path.name.lower().removesuffix(".gz")).suffix:
            case ".csv" | ".tsv" | ".txt" | ".data":
                return grids.separated(path, text_opener(path), needs)
            case ".xlsx":
                return grids.workbook(path, needs)
            case ".jsonl" | ".ndjson":
                return _records(name, partial(_json_lines, path, text_opener(path)), needs)
            case ".json":
                return _records(name, _json_rows(path).__iter__, needs)
            case ".parquet":
                return _records(name, partial(_parquet_rows, path), needs)
    except LoraEnsError:
        raise
    except (OSError, ValueError, EOFError, RecursionError, csv.Error, zlib.error) as error:
        raise LoraEnsError(f"Cannot read {path}: {first_line(error)}") from error
    raise LoraEnsError(
        f"Cannot read {path}: its name must end in .csv, .tsv, .xlsx, .jsonl, .json or .parquet."
    )


def text_opener(path: Path) -> Callable[[], IO[str]]:
    """A function that opens the file as text."""
    binary: Any = partial(gzip.open if path.suffix.lower() == ".gz" else open, path, "rb")
    with binary() as file:
        readings = from_bytes(file.read(), cp_isolation=ENCODINGS, threshold=math.inf)
    if not readings:
        raise LoraEnsError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    encoding = min((reading.encoding for reading in readings), key=ENCODINGS.index)
    return lambda: io.TextIOWrapper(binary(), encoding.replace("utf_8", "utf_8_sig"))


def _records(name: str, read: Callable[[], Iterable[Any]], needs: Sequence[Need]) -> Sheet:
    columns: dict[str, Any] = {}
    size = 0
    for size, row in enumerate(read(), 1):
        if not isinstance(row, dict):
            raise LoraEnsError(f"Row {size} of {name} is not an object with named fields.")
        columns |= dict.fromkeys(row)
    for need in needs if size else ():
        need.require(list(columns), name)
    return Sheet(name, list(columns), size, lambda: iter(read()))


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_float=Numeral, parse_int=Numeral)
    except json.JSONDecodeError as error:
        raise LoraEnsError(f"{where} is not valid JSON: {error}.") from error


def _json_lines(path: Path, text: Callable[[], IO[str]]) -> Iterator[Any]:
    with text() as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                row = _json(line, f"Line {number} of {path}")
                yield {"prompt": row} if isinstance(row, str) else row


def _json_rows(path: Path) -> list[Any]:
    with text_opener(path)() as file:
        document = _json(file.read(), str(path))
    if isinstance(document, list):
        return [{"prompt": row} if isinstance(row, str) else row for row in document]
    try:
        return squad_rows(document)
    except (KeyError, TypeError) as error:
        raise LoraEnsError(f"{path} is neither a list of objects nor in SQuAD's layout.") from error


def squad_rows(document: Any) -> list[Row]:
    return [
        {"id": qa.get("id"), "title": article.get("title", ""), "context": paragraph["context"]}
        | {"question": qa["question"], "answers": [answer["text"] for answer in qa.get("answers", ())]}
        for article in document["data"]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(PARQUET_ROWS):
            yield from batch.to_pylist()
