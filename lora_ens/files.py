"""Writing a file so that a reader finds the old one or the new one, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from lora_ens.errors import LoraEnsError, first_line


def flush(path: Path) -> None:
    """Make a file's content outlast a power cut."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block ends well."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        flush(partial)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise LoraEnsError(f"Cannot write {path}: {first_line(error)}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def require_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise LoraEnsError(f"Cannot save to {folder}: {nearest} is not a folder that may be written to.")
