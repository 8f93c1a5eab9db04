"""From a folder of adapters to members on the backbone that they were trained on."""

import os
from pathlib import Path

from lora_ens.config import Precision
from lora_ens.errors import LoraEnsError
from lora_ens.language import architecture, storage
from lora_ens.language.backbone import Backbone, load_backbone, shared_backbone
from lora_ens.language.manifest import Manifest
from lora_ens.language.member import Member
from lora_ens.language.roster import Roster
from lora_ens.seen import merged

Given = str | os.PathLike[str] | Backbone


def backbone_for(
    given: Given, precision: Precision | None, default: Precision, revision: str | None = None
) -> Backbone:
    weights = precision or default
    if not isinstance(given, Backbone):
        return load_backbone(given, weights, revision)
    return (
        given if precision in (None, given.weights) else shared_backbone(given.name, weights, given.revision)
    )


def roster_for(
    folder: Path, manifest: Manifest, members: list[Member], given: Given | None, precision: Precision | None
) -> Roster:
    if given is None and not manifest.backbone:
        raise LoraEnsError(f"The adapters in {folder} name no backbone. Pass it as backbone=.")
    backbone = backbone_for(given or manifest.backbone, precision, manifest.precision, manifest.revision)
    if manifest.fingerprint:
        backbone.require_same(manifest.fingerprint, manifest.backbone, folder)
        return Roster(backbone, members)
    architecture.require_same_tokenizer(folder, backbone.tokenizer)
    for member in members:
        architecture.require_same_tokenizer(folder / member.name, backbone.tokenizer)
        if given is None:
            member.require_made_for([manifest.backbone], manifest.revision)
    return Roster(backbone, members)


def newcomer(path: Path, name: str, roster: Roster, manifest: Manifest) -> tuple[Member, str]:
    """A member from elsewhere, and the examples that count as seen once it has joined."""
    member, backbone, folder = Member.read(path, name), roster.backbone, path.resolve().parent
    home = storage.read_manifest(folder) if storage.has_manifest(folder) else None
    if not (home and home.fingerprint and member.checksum in home.members.values()):
        # Its shapes may fit another backbone than its own.
        names = [backbone.name, *(other.backbone_name for other in roster.members)]
        member.require_made_for(names, backbone.revision)
        architecture.require_same_tokenizer(path, backbone.tokenizer)
        return member, manifest.seen
    backbone.require_same(home.fingerprint, home.backbone, path)
    if not home.template.reads_like(manifest.template, backbone.tokenizer):
        raise LoraEnsError(
            f"{path} was trained with another template than these members, so it would misread their prompts."
        )
    return member, merged(manifest.seen, home.seen)
