"""Opening a user's table, with text exactly as typed."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lora_ens.data.tables import hub
from lora_ens.data.tables.separated import read_separated
from lora_ens.data.tables.sheet import Need, Numeral, Row, Sheet
from lora_ens.data.tables.source import Source
from lora_ens.data.tables.workbooks import read_workbook
from lora_ens.errors import LoraEnsError, first_line

PARQUET_ROWS = 1024


def open_table(source: str | os.PathLike[str], needs: Sequence[Need], encoding: str | None = None) -> Sheet:
    """Read through a file or Hub data set once, so that a fault in it shows before any work is done."""
    if (name := str(source)).startswith(hub.PREFIX):
        return _records(name, hub.rows(name), needs)
    path = Path(source)
    try:
        match Path(path.name.lower().removesuffix(".gz")).suffix:
            case ".csv" | ".tsv" | ".txt" | ".data":
                return read_separated(Source(path, encoding), needs)
            case ".xlsx":
                return read_workbook(path, needs)
            case ".json" | ".jsonl" | ".ndjson" as ending:
                return _records(name, _json_rows(Source(path, encoding), ending != ".json"), needs)
            case ".parquet":
                return _records(name, partial(_parquet_rows, Source(path)), needs)
    except LoraEnsError:
        raise
    except (OSError, ValueError, EOFError, RecursionError, zlib.error) as error:
        raise LoraEnsError(f"Cannot read {path}: {first_line(error)}") from error
    raise LoraEnsError(
        f"Cannot read {path}: its name must end in .csv, .tsv, .xlsx, .jsonl, .json or .parquet."
    )


def _records(name: str, read: Callable[[], Iterable[Any]], needs: Sequence[Need]) -> Sheet:
    def rows() -> Iterator[Row]:
        return ({"prompt": row} if isinstance(row, str) else row for row in read())

    columns: dict[str, Any] = {}
    size = 0
    for size, row in enumerate(rows(), 1):
        if not isinstance(row, dict):
            raise LoraEnsError(f"Row {size} of {name} is not an object with named fields.")
        columns |= dict.fromkeys(row)
    sheet = Sheet(name, list(columns), size, rows)
    for need in needs if size else ():
        sheet.column(need)
    return sheet


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_float=Numeral, parse_int=Numeral)
    except json.JSONDecodeError as error:
        raise LoraEnsError(f"{where} is not valid JSON: {error}.") from error


def _json_lines(source: Source) -> Iterator[Any]:
    with source.text() as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _json(line, f"Line {number} of {source.path}")


def _json_rows(source: Source, named_lines: bool) -> Callable[[], Iterable[Any]]:
    """One document or one a line, whatever the file's name says."""
    with source.text() as file:
        lines = (line.strip() for line in file if not line.isspace())
        first, second = next(lines, ""), next(lines, "")
    several = second and first[0] + first[-1] in ("{}", '""')
    if several or (named_lines and not first.startswith("[")):
        return partial(_json_lines, source)
    with source.text() as file:
        document = _json(file.read(), str(source.path))
    if not (isinstance(document, dict) and "data" in document):
        return (document if isinstance(document, list) else [document]).__iter__
    try:
        return squad_rows(document).__iter__
    except (KeyError, TypeError, AttributeError) as error:
        raise LoraEnsError(f"{source.path} is neither a list of objects nor in SQuAD's layout.") from error


def squad_rows(document: Any) -> list[Row]:
    return [
        {"id": qa.get("id"), "title": article.get("title", ""), "context": paragraph["context"]}
        | {"question": qa["question"], "answers": [answer["text"] for answer in qa.get("answers", ())]}
        for article in document["data"]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def _parquet_rows(source: Source) -> Iterator[Row]:
    import pyarrow.parquet

    with source.binary() as binary, pyarrow.parquet.ParquetFile(binary) as file:
        rows = (row for batch in file.iter_batches(PARQUET_ROWS) for row in batch.to_pylist())
        features = None
        if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
            from datasets import Features

            features = Features.from_arrow_schema(file.schema_arrow)
        yield from hub.with_label_names(rows, features)


def read_text(path: Path) -> str:
    try:
        with Source(path).text() as file:
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise LoraEnsError(f"Cannot read {path}: {first_line(error)}") from error
