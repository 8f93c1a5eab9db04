"""The ensembles that the speed benchmark's contenders load, so that all run the same weights."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load, save_file

from benchmarks.speed.workloads import AS_THE_PEERS, Workload
from lora_ens import LoraEnsemble

CONFIG = "adapter_config.json"
RANDOM_SIZE = 0.02
STEPS = 24  # enough to learn where an answer ends


def prepare(work: Workload, folder: Path) -> None:
    """Write default and fast, each also as ordinary LoRA with the same weights, and one: the first member."""
    for kind, preset in (("default", None), ("fast", "fast")):
        ensemble = _taught(LoraEnsemble(work.backbone, work.members, preset=preset), work, folder / kind)
        ordinary = LoraEnsemble(ensemble.backbone, work.members, preset=preset)
        for name in ensemble.members:
            config = shutil.copytree(folder / kind / name, folder / "edited" / kind / name) / CONFIG
            config.write_text(json.dumps(json.loads(config.read_bytes()) | {"alora_invocation_tokens": None}))
            ordinary.replace_member(name, config.parent)
        ordinary.save_pretrained(folder / f"{kind}-ordinary")
        if not preset:
            ensemble.with_members(ensemble.members[:1]).save_pretrained(folder / "one")


def _taught(ensemble: LoraEnsemble, work: Workload, folder: Path) -> LoraEnsemble:
    if count := len(work.lessons):
        epochs, size = -(-STEPS // count), max(1, count // STEPS)
        ensemble.fit(work.lessons, epochs=epochs, batch_size=size, learning_rate=2e-3, **AS_THE_PEERS)
    else:  # one step settles the kind of adapter; then each gets a random B
        ensemble.fit(work.calls[0][:1], epochs=1, learning_rate=1e-9, **AS_THE_PEERS)
        ensemble.save_pretrained(folder)
        torch.manual_seed(0)
        for name in ensemble.members:
            tensors = load((path := folder / name / "adapter_model.safetensors").read_bytes())
            random = {
                key: RANDOM_SIZE * torch.randn_like(b)
                for key, b in sorted(tensors.items())
                if "lora_B" in key
            }
            save_file(tensors | random, path)
            ensemble.replace_member(name, path.parent)
    ensemble.save_pretrained(folder)
    return ensemble
