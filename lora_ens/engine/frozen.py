"""What a frozen model offers to its members, whether it writes text or only reads it."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lora_ens.engine.gelu import Gelu
from lora_ens.engine.loading.fingerprint import difference
from lora_ens.engine.loading.memory import discard, move
from lora_ens.engine.loading.precision import pack_weight
from lora_ens.engine.lora import StackedLinear
from lora_ens.errors import LoraEnsError
from lora_ens.settings import Precision


class FrozenModel:
    name: str
    revision: str | None
    device: torch.device
    fingerprint: str
    depth: int  # its number of blocks
    layers: dict[str, StackedLinear]  # the blocks' linear ones, by the names PEFT knows

    def __deepcopy__(self, _: Any) -> Self:
        return self  # it never changes

    def require_same(self, fingerprint: str, name: str, trained: object) -> None:
        if what := difference(fingerprint, self.fingerprint):
            raise LoraEnsError(
                f"{trained} was trained on the backbone {name!r}, and the {what} of {self.name!r} "
                "differ from those it had. Use the backbone that it was trained on."
            )

    def _take_weights(self, model: Any, blocks: str, precision: Precision, dtype: torch.dtype) -> None:
        """Move each weight to the device, and swap our layers in."""
        self.is_conv1d = any(isinstance(module, Conv1D) for module in model.modules())
        self.depth, self.layers = len(model.get_submodule(blocks)), {}
        for name in [name for name, _ in model.get_submodule(blocks).named_modules(prefix=blocks)]:
            module = model.get_submodule(name)
            if type(module) in (nn.Linear, Conv1D):
                weight = module.weight.data.to(self.device)
                held = pack_weight(weight.T if type(module) is Conv1D else weight, precision, dtype)
                discard(module.weight.data)
                self.layers[name] = StackedLinear(name, held, module.bias)
                model.set_submodule(name, self.layers[name])
            elif isinstance(module, NewGELUActivation):
                model.set_submodule(name, Gelu())
        for own in model.parameters():  # once all are copied, the mapped file is let go
            own.data = move(own.data, self.device)
        model.to(self.device)


def block_of(layer: str) -> int:
    return int(next(filter(str.isdigit, layer.split("."))))


def full_name(name: str | os.PathLike[str]) -> str:
    """A saved model must find a local backbone from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)
