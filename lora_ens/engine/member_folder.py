"""A model's folder: a manifest beside one PEFT adapter folder a member.

A save is written whole under `.saving/`, committed by renaming that to `.saved/`, and then copied into
place. While `.saved/` exists it is what gets loaded, so an interrupted save leaves the old model or the
new one. Files that are not the model's are left alone.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lora_ens.data.files import flush, locked, require_writable
from lora_ens.data.model_hub import CLASSIFIER, kind_in, require_no_other_kind
from lora_ens.engine.member import CONFIG, WEIGHTS, Member, require_folder_name
from lora_ens.errors import LoraEnsError, first_line

_STAGED, _COMMITTED = ".saving", ".saved"


def is_adapter(path: Path) -> bool:
    return path.is_dir() and any(path.glob("adapter_*"))


@dataclass(frozen=True)
class MemberFolder:
    path: Path
    manifest_name: str
    checksums_in: Callable[[Path], Mapping[str, str]]  # a manifest's, by member

    @property
    def manifest(self) -> Path:
        committed = self.path / _COMMITTED
        return (committed if committed.is_dir() else self.path) / self.manifest_name

    def members(self, checksums: Mapping[str, str], *, with_head: bool = False) -> list[Member]:
        members = []
        for name, checksum in checksums.items():
            require_folder_name(name)
            members.append(Member.read(path := self.manifest.with_name(name), name, with_head))
            if members[-1].checksum != checksum:
                swapping = "" if with_head else "; to swap a member, call replace_member and save"
                raise LoraEnsError(
                    f"{path / WEIGHTS} or its {CONFIG} is damaged, or was changed after the ensemble was "
                    f"saved. Restore it{swapping}."
                )
        if not members:
            raise LoraEnsError(f"{self.path / self.manifest_name} is damaged: it lists no member.")
        return members

    def save(self, write_manifest: Callable[[Path], None], members: Sequence[Member]) -> None:
        staged = self.path / _STAGED
        with locked(self.path):
            try:
                self.finish_save()
                self.require_room(members)
                for member in members:
                    member.write(staged / member.name)
                write_manifest(staged / self.manifest_name)
                for path in filter(Path.is_file, staged.rglob("*")):
                    flush(path)
                staged.rename(self.path / _COMMITTED)
                self.finish_save()
            except OSError as error:
                raise LoraEnsError(f"Cannot save to {self.path}: {first_line(error)}") from error
            finally:
                shutil.rmtree(staged, ignore_errors=True)

    def require_room(self, members: Sequence[Member]) -> None:
        """Refuse to write over an adapter that no model in this folder owns."""
        require_writable(self.path)
        if CLASSIFIER in (self.manifest_name, kind_in(self.path)):
            require_no_other_kind(self.path, self.manifest_name)
        owned = self.checksums_in(self.manifest) if self.manifest.is_file() else {}
        for member in members:
            path = self.path / member.name
            taken = member.name not in owned and (path.is_file() or is_adapter(path))
            if taken and (path.is_file() or Member.read(path, member.name).checksum != member.checksum):
                raise LoraEnsError(f"{path} exists and belongs to no saved ensemble. Save to another folder.")

    def finish_save(self) -> None:
        """Complete a save that was committed, and clear away one that was not."""
        folder, manifest = self.path, self.path / self.manifest_name
        shutil.rmtree(folder / _STAGED, ignore_errors=True)
        if not (committed := folder / _COMMITTED).is_dir():
            return
        for name in self.checksums_in(manifest) if manifest.is_file() else ():
            require_folder_name(name)
            for file in (CONFIG, WEIGHTS):
                (folder / name / file).unlink(missing_ok=True)
            with suppress(OSError):  # it stays if the user keeps other files in it
                (folder / name).rmdir()
        for path in committed.iterdir():
            if path.is_dir():
                shutil.copytree(path, folder / path.name, dirs_exist_ok=True, copy_function=_copy)
        _copy(committed / self.manifest_name, committed / "copy")
        (committed / "copy").replace(manifest)
        committed.rename(folder / _STAGED)
        shutil.rmtree(folder / _STAGED)


def _copy(source: str | Path, target: str | Path) -> None:
    flush(Path(shutil.copyfile(source, target)))
