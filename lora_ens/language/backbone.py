"""The frozen model that all members share: Transformers' own classes, with our layers swapped in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, get_args
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lora_ens.config import Precision, require_one_of
from lora_ens.errors import LoraEnsError
from lora_ens.language import architecture, processes
from lora_ens.language.attention import Layout
from lora_ens.language.discarding import discard, trim_heap
from lora_ens.language.fingerprint import difference
from lora_ens.language.gelu import Gelu
from lora_ens.language.head import Head
from lora_ens.language.layer import StackedLinear
from lora_ens.language.packing import halves_products, pack_weight
from lora_ens.language.product import Weight, uses_onednn
from lora_ens.language.route import Route, WantedOnly, run_block

MOVED_ROWS = 4096


class Backbone:
    """Loaded once, on Accelerate's device. `weights` is the precision of the blocks' linear layers."""

    def __init__(
        self, name: str | os.PathLike[str], weights: Precision = "fp32", revision: str | None = None
    ) -> None:
        require_one_of("precision", weights, get_args(Precision))
        self.name, self.weights = _full_name(name), weights
        self.revision = revision
        accelerator = processes.accelerator()
        self.device: torch.device = accelerator.device
        self.paged = self.device.type != "cpu"  # which layout attention takes
        # Most CPUs multiply bf16 far slower than fp32, so there a lower precision only saves memory.
        arithmetic = "bf16" if weights != "fp32" and self.device.type == "cuda" else "fp32"
        arithmetic = accelerator.mixed_precision if accelerator.native_amp else arithmetic
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(arithmetic, torch.float32)
        # Where a CPU's products are in bf16 anyway, training leaves their results so.
        self.halved = halves_products(weights, self.device)
        self.precision: str = arithmetic if weights == "fp32" else f"{weights} weights"

        # Weights that will be packed stay as their file has them until then, mapped and not copied.
        dtype = torch.float32 if weights == "fp32" else "auto"
        self.tokenizer, model, self.fingerprint = architecture.load(self.name, dtype, revision)
        self.positions = architecture.positions(model.config)
        self.cache_shape = architecture.cache_shape(model.config)
        self.is_conv1d = any(isinstance(module, Conv1D) for module in model.modules())
        self.layers = self._swap_layers(model.requires_grad_(False).eval())
        head = model.get_output_embeddings().weight  # the input embeddings too, where they are tied
        self.head = Head(_empty_head(head, self.device), len(head))
        for parameter in model.parameters():  # once all are copied, the mapped file is let go
            target = (
                torch.empty(parameter.shape, dtype=torch.float32, device=self.device)
                if parameter is not head
                else self.head.weight[: len(head)]
            )
            parameter.data = _move(parameter.data, target)
        self.body: nn.Module = model.base_model.to(self.device)
        blocks = next(child for child in self.body.children() if isinstance(child, nn.ModuleList))
        blocks[-1].mlp = WantedOnly(blocks[-1].get_submodule("mlp"))
        for number, block in enumerate(blocks):
            block.forward = partial(run_block, number, block.forward)
        _loaded[self.name, weights, revision] = self

    def __deepcopy__(self, _: Any) -> "Backbone":
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights suit only this machine, so a copy in another process loads its own."""
        return _reloaded, (self.name, self.weights, self.revision, self.fingerprint)

    def require_same(self, fingerprint: str, name: str, trained: object) -> None:
        if what := difference(fingerprint, self.fingerprint):
            raise LoraEnsError(
                f"{trained} was trained on the backbone {name!r}, and the {what} of {self.name!r} "
                "differ from those it had. Use the backbone that it was trained on."
            )

    def states(self, tokens: Tensor, positions: Tensor, layout: Layout, route: Route) -> Tensor:
        """Run flat `tokens`; return the final states [wanted, hidden] of those that the route wants."""
        dtype = torch.bfloat16 if self.halved and torch.is_grad_enabled() else self.dtype
        with route.followed(), torch.autocast(self.device.type, dtype, dtype != torch.float32):
            output = self.body(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
            )
        return output.last_hidden_state.squeeze(0).index_select(0, route.wanted).float()

    def _swap_layers(self, model: Any) -> dict[str, StackedLinear]:
        """Return the linear layers, the head apart, under the names that PEFT knows."""
        layers = {}
        for name in [name for name, _ in model.named_modules()]:
            module = model.get_submodule(name)
            if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings():
                layers[name] = StackedLinear(name, self._held(module), module.bias)
                model.set_submodule(name, layers[name])
            elif isinstance(module, NewGELUActivation):
                model.set_submodule(name, Gelu())
        return layers

    def _held(self, module: Any) -> Weight:
        weight = module.weight.data.to(self.device)
        held = pack_weight(weight.T if isinstance(module, Conv1D) else weight, self.weights, self.dtype)
        discard(module.weight.data)
        trim_heap()
        return held


def _empty_head(like: Tensor, device: torch.device) -> Tensor:
    """oneDNN is fastest on a head that is stored as [hidden, tokens], in rows of whole cache lines."""
    tokens, hidden = like.shape
    if not uses_onednn(device):
        return torch.empty(tokens, hidden, dtype=torch.float32, device=device)
    head = torch.empty(hidden, tokens + -tokens % 16, dtype=torch.float32).T
    head[tokens:] = 0
    return head


def _move(weight: Tensor, target: Tensor) -> Tensor:
    """A piece at a time, so that the weight is never held twice."""
    for source, piece in zip(weight.split(MOVED_ROWS), target.split(MOVED_ROWS)):
        piece.copy_(source)
        discard(source)
    return target


_loaded: WeakValueDictionary[tuple[str, str, str | None], Backbone] = WeakValueDictionary()


def shared_backbone(name: str, weights: Precision = "fp32", revision: str | None = None) -> Backbone:
    """The backbone that is already loaded under this name, if there is one."""
    return _loaded.get((_full_name(name), weights, revision)) or Backbone(name, weights, revision)


def _reloaded(name: str, weights: Precision, revision: str | None, fingerprint: str) -> Backbone:
    backbone = shared_backbone(name, weights, revision)
    backbone.require_same(fingerprint, name, "The copied ensemble")
    return backbone


_sharing = ContextVar("sharing", default=False)


@contextmanager
def sharing_backbones() -> Iterator[None]:
    """Within this, ensembles take a backbone that is loaded already. Outside, its files may have changed."""
    token = _sharing.set(True)
    try:
        yield
    finally:
        _sharing.reset(token)


def load_backbone(name: str | os.PathLike[str], weights: Precision, revision: str | None) -> Backbone:
    return (shared_backbone if _sharing.get() else Backbone)(str(name), weights, revision)


def _full_name(name: str | os.PathLike[str]) -> str:
    """A saved ensemble must find a local backbone from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)
