"""From a folder of adapters to members on the backbone that they were trained on."""

from pathlib import Path

from lora_ens.data.seen import merged
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.loading import pretrained
from lora_ens.engine.member import Member
from lora_ens.ensemble import storage
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.roster import Roster
from lora_ens.errors import LoraEnsError


def roster_for(
    folder: Path, manifest: Manifest, members: list[Member], backbone: Backbone, renamed: bool
) -> Roster:
    if manifest.fingerprint:
        backbone.require_same(manifest.fingerprint, manifest.backbone, folder)
        return Roster(backbone, members)
    pretrained.require_same_tokenizer(folder, backbone.tokenizer)
    for member in members:
        pretrained.require_same_tokenizer(folder / member.name, backbone.tokenizer)
        if not renamed:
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
        pretrained.require_same_tokenizer(path, backbone.tokenizer)
        return member, manifest.seen
    backbone.require_same(home.fingerprint, home.backbone, path)
    if not home.template.reads_like(manifest.template, backbone.tokenizer):
        raise LoraEnsError(
            f"{path} was trained with another template than these members, so it would misread their prompts."
        )
    return member, merged(manifest.seen, home.seen)
