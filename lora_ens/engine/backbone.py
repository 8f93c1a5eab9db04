"""The frozen model that all members share: Transformers' own classes, with our layers swapped in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, get_args
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from lora_ens.engine import distributed
from lora_ens.engine.attention.cpu import CpuBackend
from lora_ens.engine.attention.interface import Layout, tree_attention
from lora_ens.engine.attention.paged import PagedBackend
from lora_ens.engine.distributed import Device
from lora_ens.engine.forward_context import ForwardContext, WantedOnly, run_block
from lora_ens.engine.frozen import FrozenModel, full_name
from lora_ens.engine.head import Head
from lora_ens.engine.int8 import Int8Head
from lora_ens.engine.loading import pretrained
from lora_ens.engine.loading.architectures import ARCHITECTURES, Architecture, cache_shape, positions
from lora_ens.engine.loading.parity import keeping_parity
from lora_ens.engine.loading.precision import multiplies_in_bf16
from lora_ens.errors import LoraEnsError, first_line
from lora_ens.settings import Precision, require_one_of

ATTENTION = "lora_ens_tree"


class Backbone(FrozenModel):
    """`weights` is the precision of the blocks' linear layers. The default device is Accelerate's."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        weights: Precision = "fp32",
        revision: str | None = None,
        device: Device = None,
    ) -> None:
        require_one_of("precision", weights, get_args(Precision))
        self.name, self.weights, self.revision = full_name(name), weights, revision
        self.device = distributed.device_for(device)
        # Most CPUs multiply bf16 far slower than fp32, so there a lower precision only saves memory.
        usual = "bf16" if weights != "fp32" and self.device.type == "cuda" else "fp32"
        arithmetic = distributed.mixed_precision(self.device) or usual
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(arithmetic, torch.float32)
        # Where a CPU's matmuls are in bf16 anyway, training leaves their results so.
        self.halved = multiplies_in_bf16(weights, self.device)
        self.precision: str = arithmetic if weights == "fp32" else f"{weights} weights"

        # Weights that will be packed stay as their file has them until then, mapped and not copied.
        stored = torch.float32 if weights == "fp32" else "auto"
        self.tokenizer, model, self.fingerprint = pretrained.load(self.name, stored, revision)
        spec = ARCHITECTURES.get(model.config.model_type, Architecture())
        self.dtype = torch.float32  # Transformers' head would lose too much under autocast to be compared
        try:
            self.positions, self.cache_shape = positions(model.config), cache_shape(model.config)
            self._take_weights(model.requires_grad_(False).eval(), spec.blocks, weights, dtype)
            head = spec.head(model)
            transform = spec.logits and partial(spec.logits, model.config)
            quantised = Int8Head(head.weight.data) if weights == "w8a8" else None
            self.head = Head(head.weight.data, head.bias, transform, quantised)
            self.body: nn.Module = model.base_model
            rounded = self.halved or dtype != torch.float32 or weights == "w8a8"
            with torch.no_grad(), keeping_parity(self, model, rounded):
                self._patch_blocks(model, spec)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise LoraEnsError(f"Cannot run the backbone {self.name!r}: {first_line(error)}") from error
        self.dtype = dtype
        _loaded[self.name, weights, revision, self.device] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights suit only this machine, so a copy in another process loads its own."""
        return _reloaded, (self.fingerprint, self.name, self.weights, self.revision, self.device.type)

    def states(self, tokens: Tensor, positions: Tensor, layout: Layout, current: ForwardContext) -> Tensor:
        """Run flat `tokens`; return the final states [wanted, hidden] of those that are wanted."""
        dtype = torch.bfloat16 if self.halved and torch.is_grad_enabled() else self.dtype
        with current.active(), torch.autocast(self.device.type, dtype, dtype != torch.float32):
            output = self.body(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
            )
        return output.last_hidden_state.squeeze(0).index_select(0, current.wanted).float()

    def _patch_blocks(self, model: Any, spec: Architecture) -> None:
        AttentionInterface.register(ATTENTION, tree_attention)
        model.set_attn_implementation(ATTENTION)
        blocks = model.get_submodule(spec.blocks)
        softcap = getattr(blocks[0].get_submodule(spec.attention), spec.attention_softcap, None)
        self.attention = (CpuBackend if self.device.type == "cpu" else PagedBackend)(self.device, softcap)
        blocks[-1].set_submodule(spec.mlp, WantedOnly(blocks[-1].get_submodule(spec.mlp)))
        for number, block in enumerate(blocks):
            block.forward = partial(run_block, number, block.forward)


_loaded: WeakValueDictionary[tuple[Any, ...], Backbone] = WeakValueDictionary()


def shared_backbone(
    name: str, weights: Precision = "fp32", revision: str | None = None, device: Device = None
) -> Backbone:
    """The backbone that is already loaded so, if there is one."""
    key = full_name(name), weights, revision, distributed.device_for(device)
    return _loaded.get(key) or Backbone(*key)


def _reloaded(fingerprint: str, name: str, *options: Any) -> Backbone:
    backbone = shared_backbone(name, *options)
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


def load_backbone(
    given: "str | os.PathLike[str] | Backbone",
    weights: Precision | None,
    default: Precision,
    revision: str | None,
    device: Device,
) -> Backbone:
    """One that is given loaded serves as it is, unless another precision or device is asked for."""
    if not isinstance(given, Backbone):
        load = shared_backbone if _sharing.get() else Backbone
        return load(str(given), weights or default, revision, device)
    weights, device = weights or given.weights, distributed.device_for(device or given.device)
    same = (weights, device) == (given.weights, given.device)
    return given if same else shared_backbone(given.name, weights, given.revision, device)
