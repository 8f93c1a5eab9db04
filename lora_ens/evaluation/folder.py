"""A report's folder. It may hold the user's own files, and only an earlier report is replaced."""

from collections.abc import Iterable
from pathlib import Path

from lora_ens.data import require_writable
from lora_ens.errors import LoraEnsError

PAGE, ROWS = "report.html", "rows.jsonl"
# What each release has written near the top of each file.
_SIGNS = {PAGE: b"color: #1c2430; background: #fff; max-width: 68rem", ROWS: b'{"format_version": '}
OPENING_BYTES = 4096


def _is_ours(path: Path) -> bool:
    if path.name not in _SIGNS:  # a figure
        return _is_ours(path.with_name(PAGE))
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNS[path.name] in file.read(OPENING_BYTES)


def require_room(folder: Path, names: Iterable[str]) -> None:
    require_writable(folder)
    for path in (folder / name for name in names):
        if path.exists() and not _is_ours(path):
            raise LoraEnsError(f"{path} exists, and is not from an earlier report. Write to another folder.")


def page_files(figures: Iterable[str]) -> list[str]:
    return [PAGE, *(f"{name}.png" for name in figures)]
