"""An ensemble's folder: one that was saved, or one of PEFT adapters from elsewhere."""

import re
from collections.abc import Sequence
from pathlib import Path

from lora_ens.data.model_hub import ENSEMBLE, KINDS, kind_in
from lora_ens.data.tokenization.template import VERBATIM
from lora_ens.engine.member import Member
from lora_ens.engine.member_folder import MemberFolder, is_adapter
from lora_ens.ensemble.manifest import Manifest
from lora_ens.errors import LoraEnsError


def folder_at(path: Path) -> MemberFolder:
    return MemberFolder(path, ENSEMBLE, lambda manifest: Manifest.read(manifest).members)


def has_manifest(folder: Path) -> bool:
    return folder_at(folder).manifest.is_file()


def read_manifest(folder: Path) -> Manifest:
    return Manifest.read(folder_at(folder).manifest)


def saved_at(folder: Path) -> int:
    return folder_at(folder).manifest.stat().st_mtime_ns


def save(folder: Path, manifest: Manifest, members: Sequence[Member]) -> None:
    folder_at(folder).save(manifest.write, members)


def load(folder: Path) -> tuple[Manifest, list[Member]]:
    if not has_manifest(folder):
        return _load_adapters(folder)
    return (manifest := read_manifest(folder)), folder_at(folder).members(manifest.members)


def _load_adapters(folder: Path) -> tuple[Manifest, list[Member]]:
    """PEFT adapters that were trained elsewhere."""
    if not folder.is_dir():
        raise LoraEnsError(f"There is no folder {folder}. Pass the one that save_pretrained wrote.")
    if kind := kind_in(folder):
        raise LoraEnsError(
            f"{folder} holds {KINDS[kind]}, not an ensemble. Open it with the class that saved it."
        )
    paths = [path for path in folder.iterdir() if is_adapter(path) and not path.name.startswith(".")]
    if not paths:
        hint = " It is one adapter: pass the folder above it." if is_adapter(folder) else ""
        raise LoraEnsError(f"{folder} holds neither {ENSEMBLE} nor folders of PEFT adapters.{hint}")
    members = [Member.read(path, path.name) for path in sorted(paths, key=_natural_order)]
    return Manifest(members[0].backbone_name, template=VERBATIM, revision=members[0].revision), members


def _natural_order(path: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]
