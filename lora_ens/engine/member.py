"""One member, held as the ordinary PEFT LoRA adapter that it is on disk."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from lora_ens.data import seed_for
from lora_ens.data.tokenization import Tokens
from lora_ens.engine.frozen import FrozenModel, block_of
from lora_ens.errors import LoraEnsError, first_line
from lora_ens.settings import AdapterSettings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_HEAD = "base_model.model.head."
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Options that we apply, or that leave the logits alone. Any other that is switched on is refused, so
# a variant that PEFT gains later cannot be mistaken for plain LoRA.
_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("alora_invocation_tokens", "fan_in_fan_out", "base_model_name_or_path", "revision", "task_type"),
    *("auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config"),
}
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the backbone's weights.
_HARMLESS = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True, eq=False)
class Member:
    """Its values never change, so ensembles and their views can share members."""

    name: str  # also seeds the member's initialisation, data order, dropout and samples
    config: dict[str, Any] = field(repr=False)
    weights: dict[str, tuple[Tensor, Tensor]] = field(repr=False)  # by layer: A [rank, in], B [out, rank]
    head: dict[str, Tensor] = field(repr=False, default_factory=dict)  # a classifier's: weight and bias

    def __post_init__(self) -> None:
        require_folder_name(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A view of a stack would take all members' weights along."""
        weights = {layer: (a.clone(), b.clone()) for layer, (a, b) in self.weights.items()}
        return Member, (self.name, self.config, weights, self.head)

    @classmethod
    def fresh(cls, name: str, backbone: FrozenModel, settings: AdapterSettings) -> "Member":
        endings = settings.target_modules or sorted({layer.rpartition(".")[2] for layer in backbone.layers})
        for ending in endings:
            if not any(f".{layer}".endswith(f".{ending}") for layer in backbone.layers):
                raise LoraEnsError(
                    f"target_modules names {ending!r}, but no linear layer of {backbone.name} ends so. "
                    f"Their names look like {next(iter(backbone.layers))!r}."
                )
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": backbone.name,
            "r": settings.rank,
            "lora_alpha": settings.alpha,
            "lora_dropout": settings.dropout,
            "target_modules": list(endings),
            "fan_in_fan_out": backbone.is_conv1d,
            "inference_mode": True,
        }
        if backbone.revision:
            config["revision"] = backbone.revision
        if (blocks := settings.adapted_blocks(backbone.depth)).start:
            config["layers_to_transform"] = list(blocks)
        mine, common = (torch.Generator().manual_seed(seed_for(own, "initialisation")) for own in (name, ""))
        weights, shared = {}, settings.shared(backbone.depth)
        for layer in _targets(config, backbone):
            generator = common if block_of(layer) < shared else mine
            outputs, inputs = backbone.layers[layer].weight.shape
            a = torch.empty(settings.rank, inputs).uniform_(
                -(inputs**-0.5), inputs**-0.5, generator=generator
            )
            weights[layer] = a, torch.zeros(outputs, settings.rank)
        return cls(name, config, weights)

    @classmethod
    def read(cls, folder: Path, name: str, with_head: bool = False) -> "Member":
        config, tensors = _read_config(folder / CONFIG, with_head), _read_tensors(folder / WEIGHTS)
        head = {
            own.removeprefix(_HEAD): tensors.pop(own)
            for own in sorted(tensors)
            if with_head and own.startswith(_HEAD)
        }
        return cls(name, config, _by_layer(tensors, folder / WEIGHTS), head)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / CONFIG).write_text(json.dumps(self.config, indent=2) + "\n")
        tensors = {
            f"base_model.model.{layer}.lora_{letter}.weight": tensor.contiguous()
            for layer, pair in self.weights.items()
            for letter, tensor in zip("AB", pair)
        } | {_HEAD + name: tensor for name, tensor in self.head.items()}
        (folder / WEIGHTS).write_bytes(save(tensors, metadata={"format": "pt"}))

    def with_head(self, weight: Tensor, bias: Tensor) -> "Member":
        """PEFT loads it into a linear layer named `head`."""
        head = {"bias": bias, "weight": weight.contiguous()}
        return replace(self, config=self.config | {"modules_to_save": ["head"]}, head=head)

    def halved(self) -> "Member":
        return replace(self, weights={layer: (a.half(), b.half()) for layer, (a, b) in self.weights.items()})

    @cached_property
    def checksum(self) -> str:
        """Of the config and tensors, however their files are formatted."""
        summary = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for layer, pair in [
            *sorted(self.weights.items()),
            *((name, [own]) for name, own in self.head.items()),
        ]:
            summary.update(layer.encode())
            for tensor in pair:
                summary.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return summary.hexdigest()

    @property
    def backbone_name(self) -> str:
        return self.config.get("base_model_name_or_path") or ""

    @property
    def revision(self) -> str | None:
        """Of its backbone."""
        return self.config.get("revision") or None

    @property
    def invocation(self) -> Tokens | None:
        return tuple(self.config.get("alora_invocation_tokens") or ()) or None

    @property
    def dropout(self) -> float:
        return self.config.get("lora_dropout", 0.0)

    @property
    def is_trained(self) -> bool:
        return any(b.any() for _, b in self.weights.values())

    def scale(self, layer: str) -> float:
        rank = self._option(layer, "r", "rank_pattern")
        alpha = self._option(layer, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def require_made_for(self, backbones: Sequence[str], revision: str | None) -> None:
        """Compare last parts of names: "gpt2" and "openai-community/gpt2" are one model."""
        if self.backbone_name and Path(self.backbone_name).name not in [
            Path(name).name for name in backbones
        ]:
            raise LoraEnsError(
                f"Member {self.name!r} was trained on the backbone {self.backbone_name!r}, not on "
                f"{backbones[0]!r}. If they are one model, correct base_model_name_or_path in its {CONFIG}."
            )
        if (self.revision or "main") != (revision or "main"):
            raise LoraEnsError(
                f"Member {self.name!r} was trained on revision {self.revision or 'main'!r} of its backbone, "
                f"and the others on {revision or 'main'!r}."
            )

    def require_fit(self, backbone: FrozenModel) -> None:
        """Refuse a backbone whose layers are not the ones that this member adapts."""
        misfits = set(_targets(self.config, backbone)) ^ set(self.weights)
        for layer in self.weights.keys() - misfits:
            outputs, inputs = backbone.layers[layer].weight.shape
            rank = self._option(layer, "r", "rank_pattern")
            if [tensor.shape for tensor in self.weights[layer]] != [(rank, inputs), (outputs, rank)]:
                misfits.add(layer)
        if misfits:
            raise LoraEnsError(
                f"Member {self.name!r}, made for {self.backbone_name!r}, does not fit the backbone "
                f"{backbone.name!r} at {min(misfits)}. Only the linear layers of its blocks can be adapted."
            )

    def _option(self, layer: str, name: str, pattern_name: str) -> float:
        pattern = self.config.get(pattern_name) or {}
        return pattern.get(get_pattern_key(pattern, layer), self.config[name])


def require_folder_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[^./\\][^/\\]*", name) and name.isprintable()):
        raise LoraEnsError(f"{name!r} cannot name a member: it must be a plain folder name.")


def _targets(config: dict[str, Any], backbone: FrozenModel) -> list[str]:
    names = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    selection = LoraConfig(**{name: value for name, value in config.items() if name in names})
    return [layer for layer in backbone.layers if check_target_module_exists(selection, layer)]


def _read_config(path: Path, with_head: bool) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        switched_on = [name for name, value in config.items() if value and name not in _UNDERSTOOD]
    except (OSError, ValueError, AttributeError) as error:
        raise LoraEnsError(f"{path} is missing or damaged: {first_line(error)}") from error
    for name in switched_on:
        if config[name] not in _HARMLESS.get(name, ()) and not (with_head and name == "modules_to_save"):
            raise LoraEnsError(
                f"{path} sets {name} to {config[name]!r}, which lora-ens cannot run. "
                "Members must be LoRA, rsLoRA or Activated LoRA on linear layers."
            )
    for name in ("r", "lora_alpha"):
        if not isinstance(config.get(name), int | float) or not config.get("target_modules"):
            raise LoraEnsError(f"{path} is damaged: it must give r, lora_alpha and target_modules.")
    return config


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.exists() and path.with_suffix(".bin").exists():
        raise LoraEnsError(
            f"{path} is missing, and the pickle beside it is unsafe to load. Save it as safetensors."
        )
    try:
        return load(path.read_bytes())  # not mapped: the file may be replaced while we run
    except (OSError, SafetensorError) as error:
        raise LoraEnsError(f"{path} is missing or damaged: {first_line(error)}") from error


def _by_layer(tensors: dict[str, Tensor], path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (parts := _TENSOR_NAME.fullmatch(name)):
            raise LoraEnsError(
                f"{path} holds {name}, but lora-ens runs only LoRA on the blocks' linear layers."
            )
        if not tensor.isfinite().all():
            raise LoraEnsError(f"{path} is damaged: {name} holds values that are not finite.")
        halves.setdefault(parts[1], {})[parts[2]] = tensor
    if not halves or any(len(pair) < 2 for pair in halves.values()):
        raise LoraEnsError(f"{path} is damaged: each adapted layer needs both lora_A and lora_B.")
    return {layer: (pair["A"], pair["B"]) for layer, pair in halves.items()}
