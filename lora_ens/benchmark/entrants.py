"""The ensembles that the speed benchmark's contenders load, so that all run the same weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lora_ens.benchmark.workloads import Workload
from lora_ens.language import storage
from lora_ens.language.ensemble import LoraEnsemble
from lora_ens.language.member import Member

RANDOM_SIZE = 0.02
STEPS = 24  # enough to learn where an answer ends


def prepare(work: Workload, folder: Path) -> None:
    """Write default, ordinary (the same weights as ordinary LoRA), one (its first member) and fast."""
    ensemble = LoraEnsemble(work.backbone, work.members)
    _taught(ensemble, work).save_pretrained(folder / "default")
    ensemble.with_members(ensemble.members[:1]).save_pretrained(folder / "one")
    manifest, members = storage.load(folder / "default")
    ordinary = [replace(m, config=m.config | {"alora_invocation_tokens": None}) for m in members]
    checksums = {member.name: member.checksum for member in ordinary}
    storage.save(folder / "ordinary", replace(manifest, members=checksums), ordinary)
    if work.lessons and work.has_contexts:
        _taught(LoraEnsemble(work.backbone, work.members, preset="fast"), work).save_pretrained(
            folder / "fast"
        )


def _taught(ensemble: LoraEnsemble, work: Workload) -> LoraEnsemble:
    if count := len(work.lessons):
        settings: dict[str, Any] = {
            "epochs": -(-STEPS // count),
            "batch_size": max(1, count // STEPS),
            "learning_rate": 2e-3,
        }
        return ensemble.fit(list(work.lessons), validation=None, **settings)
    roster, generator = ensemble._roster, torch.Generator().manual_seed(0)
    if work.has_contexts:
        roster = roster.activated(ensemble._encoder(roster).marker)

    def random(member: Member) -> Member:
        pairs = member.weights.items()
        weights = {
            name: (a, b.clone().normal_(0, RANDOM_SIZE, generator=generator)) for name, (a, b) in pairs
        }
        return replace(member, weights=weights)

    ensemble._roster = roster.updated(list(map(random, roster.members)))
    return ensemble
