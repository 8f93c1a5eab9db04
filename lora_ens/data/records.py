"""JSON values and arrays, nested, as one safetensors file. One tensor of JSON says what the others are."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lora_ens.errors import LoraEnsError, first_line

_INDEX, _ARRAY = "index.json", "$array"


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Path):
            return str(value)
        if not isinstance(value, np.ndarray):
            raise LoraEnsError(f"A setting or label holds a {type(value).__name__}, which cannot be saved.")
        arrays[str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY: str(len(arrays) - 1)}

    index = json.dumps({"format_version": version} | record, default=set_aside)
    save_file(arrays | {_INDEX: np.frombuffer(index.encode(), np.uint8)}, path)


@contextmanager
def reading_record(path: Path, versions: Sequence[int]) -> Iterator[dict[str, Any]]:
    """An error in taking the record apart is reported as damage to the file."""
    try:
        arrays = load_file(path)
        record = json.loads(
            arrays[_INDEX].tobytes(), object_hook=lambda d: arrays[d[_ARRAY]] if _ARRAY in d else d
        )
        if (version := record["format_version"]) not in versions:
            raise LoraEnsError(
                f"{path} has format version {version!r}, not {versions[-1]}. Upgrade lora-ens."
            )
        yield record
    except LoraEnsError:
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise LoraEnsError(f"{path} is damaged ({type(error).__name__}: {first_line(error)}).") from error
