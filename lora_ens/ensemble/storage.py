"""An ensemble's folder: a manifest beside one PEFT adapter folder a member.

A save is written whole under `.saving/`, committed by renaming that to `.saved/`, and then copied into
place. While `.saved/` exists it is what gets loaded, so an interrupted save leaves the old ensemble or the
new one. Files that are not the ensemble's are left alone.
"""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lora_ens.data.files import flush, locked, require_writable
from lora_ens.data.tokenization.template import VERBATIM
from lora_ens.engine.member import CONFIG, WEIGHTS, Member, require_folder_name
from lora_ens.ensemble.manifest import MANIFEST, Manifest
from lora_ens.errors import LoraEnsError, first_line

_STAGED, _COMMITTED = ".saving", ".saved"


def _current(folder: Path) -> Path:
    return folder / _COMMITTED if (folder / _COMMITTED).is_dir() else folder


def has_manifest(folder: Path) -> bool:
    return (_current(folder) / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(_current(folder) / MANIFEST)


def saved_at(folder: Path) -> int:
    return (_current(folder) / MANIFEST).stat().st_mtime_ns


def load(folder: Path) -> tuple[Manifest, list[Member]]:
    if not has_manifest(folder):
        return _load_adapters(folder)
    manifest, members = read_manifest(folder), []
    for name, checksum in manifest.members.items():
        require_folder_name(name)
        path = _current(folder) / name
        members.append(Member.read(path, name))
        if members[-1].checksum != checksum:
            raise LoraEnsError(
                f"{path / WEIGHTS} or its {CONFIG} is damaged, or was changed after the ensemble was saved. "
                "Restore it; to swap a member, call replace_member and save."
            )
    if not members:
        raise LoraEnsError(f"{folder / MANIFEST} is damaged: it lists no member.")
    return manifest, members


def _load_adapters(folder: Path) -> tuple[Manifest, list[Member]]:
    """PEFT adapters that were trained elsewhere."""
    if not folder.is_dir():
        raise LoraEnsError(f"There is no folder {folder}. Pass the one that save_pretrained wrote.")
    paths = [path for path in folder.iterdir() if _is_adapter(path) and not path.name.startswith(".")]
    if not paths:
        hint = " It is one adapter: pass the folder above it." if _is_adapter(folder) else ""
        raise LoraEnsError(f"{folder} holds neither {MANIFEST} nor folders of PEFT adapters.{hint}")
    members = [Member.read(path, path.name) for path in sorted(paths, key=_natural_order)]
    return Manifest(members[0].backbone_name, template=VERBATIM, revision=members[0].revision), members


def _is_adapter(path: Path) -> bool:
    return path.is_dir() and any(path.glob("adapter_*"))


def _natural_order(path: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def save(folder: Path, manifest: Manifest, members: Sequence[Member]) -> None:
    with locked(folder):
        try:
            finish_save(folder)
            require_room(folder, members)
            for member in members:
                member.write(folder / _STAGED / member.name)
            manifest.write(folder / _STAGED / MANIFEST)
            _flush_all(folder / _STAGED)
            (folder / _STAGED).rename(folder / _COMMITTED)
            finish_save(folder)
        except OSError as error:
            shutil.rmtree(folder / _STAGED, ignore_errors=True)
            raise LoraEnsError(f"Cannot save to {folder}: {first_line(error)}") from error


def _flush_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            flush(path)


def require_room(folder: Path, members: Sequence[Member]) -> None:
    """Refuse to write over an adapter that no ensemble in this folder owns."""
    require_writable(folder)
    owned = read_manifest(folder).members if has_manifest(folder) else {}
    for member in members:
        path = folder / member.name
        taken = member.name not in owned and (path.is_file() or _is_adapter(path))
        if taken and (path.is_file() or Member.read(path, member.name).checksum != member.checksum):
            raise LoraEnsError(f"{path} exists and belongs to no saved ensemble. Save to another folder.")


def finish_save(folder: Path) -> None:
    """Complete a save that was committed, and clear away one that was not."""
    shutil.rmtree(folder / _STAGED, ignore_errors=True)
    committed = folder / _COMMITTED
    if not committed.is_dir():
        return
    if (folder / MANIFEST).is_file():
        for name in Manifest.read(folder / MANIFEST).members:
            require_folder_name(name)
            for file in (CONFIG, WEIGHTS):
                (folder / name / file).unlink(missing_ok=True)
            with suppress(OSError):  # it stays if the user keeps other files in it
                (folder / name).rmdir()
    for path in committed.iterdir():
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True, copy_function=_copy)
    _copy(committed / MANIFEST, committed / "copy")
    (committed / "copy").replace(folder / MANIFEST)
    committed.rename(folder / _STAGED)
    shutil.rmtree(folder / _STAGED)


def _copy(source: str | Path, target: str | Path) -> None:
    flush(Path(shutil.copyfile(source, target)))
