"""Safe writing: one writer at a time, and a reader finds the old file or the new one, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from lora_ens.errors import LoraEnsError, first_line

LOCK = ".lock"


def flush(path: Path) -> None:
    """Make a file's content outlast a power cut."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def _workshop(path: Path) -> Path:
    """A folder, as some writers put files of their own beside the one asked for."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only if the block ends well."""
    workshop = _workshop(path)
    with locked(path.parent, f".{path.name}{LOCK}"):
        try:
            workshop.mkdir(exist_ok=True)
            yield workshop / path.name
            flush(workshop / path.name)
            (workshop / path.name).replace(path)
        except (OSError, SafetensorError) as error:
            raise LoraEnsError(f"Cannot write {path}: {first_line(error)}") from error
        finally:
            shutil.rmtree(workshop, ignore_errors=True)


def remove(path: Path) -> None:
    """With whatever a run that was killed while replacing it left behind."""
    with locked(path.parent, f".{path.name}{LOCK}"):
        shutil.rmtree(_workshop(path), ignore_errors=True)
        path.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise LoraEnsError(f"Cannot save to {folder}: {nearest} is not a folder that may be written to.")


@contextmanager
def locked(folder: Path, name: str = LOCK) -> Iterator[None]:
    """Keep other processes from writing here. The lock ends with its process, however that ends."""
    require_writable(folder)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder.resolve() / name, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise LoraEnsError(f"Another run is writing to {folder}. Wait for it, or write elsewhere.") from error
    except OSError as error:
        raise LoraEnsError(f"Cannot save to {folder}: {first_line(error)}") from error
    try:
        yield
    finally:
        with suppress(OSError):  # removed while held, so that a run that failed leaves nothing behind
            if lock.lock_counter == 1:
                Path(lock.lock_file).unlink()
                for path in made:
                    path.rmdir()
        lock.release()
