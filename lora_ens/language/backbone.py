"""The frozen model that all members share: Transformers' own classes, with our layers swapped in."""

import hashlib
import os
import threading
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate import Accelerator
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lora_ens.errors import LoraEnsError, first_line
from lora_ens.language.attention import Layout, tree_attention
from lora_ens.language.gelu import Gelu
from lora_ens.language.layer import Factors, Owners, Route, StackedLinear

# Tested against PEFT. Others may have what tree attention ignores: sliding windows, ALiBi, soft caps.
ARCHITECTURES = ("gpt2", "llama")
ATTENTION = "lora_ens_tree"


class Backbone:
    """Loaded once, on the device and at the precision that Accelerate is configured for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = _full_name(name)
        self.accelerator = Accelerator()
        self.device: torch.device = self.accelerator.device
        self.paged = self.device.type != "cpu"  # which layout attention takes
        self.precision: str = self.accelerator.mixed_precision if self.accelerator.native_amp else "fp32"
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision, torch.float32)
        self.tokenizer, model = _load(self.name)
        self.fingerprint = _fingerprint(model)
        model.requires_grad_(False).eval().to(self.device)
        self.positions: int = model.config.max_position_embeddings
        self.cache_shape = _cache_shape(model.config)
        self.head: Tensor = model.get_output_embeddings().weight.data  # [vocabulary, hidden]
        self.is_conv1d = any(isinstance(module, Conv1D) for module in model.modules())
        self._route = Route()
        self._lock = threading.Lock()
        self.layers = _swap_layers(model, self._route)
        self.body: nn.Module = model.base_model
        blocks = next(child for child in self.body.children() if isinstance(child, nn.ModuleList))
        self._last_mlp = blocks[-1].mlp = _WantedOnly(blocks[-1].get_submodule("mlp"), self._route)
        _loaded[self.name] = self

    def require_same(self, fingerprint: str, name: str, trained: object) -> None:
        if fingerprint != self.fingerprint:
            raise LoraEnsError(
                f"{trained} was trained on the backbone {name!r}, and the weights of {self.name!r} "
                "differ from those it had. Use the backbone that it was trained on."
            )

    def states(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: Layout,
        *,
        factors: dict[str, Factors],
        dropout: dict[int, tuple[float, torch.Generator]],
        owners: Owners,
        wanted: Tensor,
        wanted_owners: Owners,
    ) -> Tensor:
        """Run flat `tokens`; return the final states [wanted, hidden] of those that `wanted` numbers."""
        with self._lock, self.accelerator.autocast():
            route = self._route
            route.factors, route.dropout, route.owners = factors, dropout, owners
            self._last_mlp.wanted, self._last_mlp.owners = wanted, wanted_owners
            output = self.body(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
            )
        return output.last_hidden_state.squeeze(0).index_select(0, wanted).float()


_loaded: WeakValueDictionary[str, Backbone] = WeakValueDictionary()


def shared_backbone(name: str) -> Backbone:
    """The backbone that is already loaded under this name, if there is one."""
    return _loaded.get(_full_name(name)) or Backbone(name)


def _full_name(name: str | os.PathLike[str]) -> str:
    """A saved ensemble must find a local backbone from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)


class _WantedOnly(nn.Module):
    """The last block's MLP feeds no later key or value, so it runs only where a state is wanted."""

    wanted: Tensor
    owners: Owners

    def __init__(self, mlp: nn.Module, route: Route) -> None:
        super().__init__()
        self.mlp, self.route = mlp, route

    def forward(self, hidden: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        if len(self.wanted):
            self.route.owners = self.owners
            output[:, self.wanted] = self.mlp(hidden[:, self.wanted]).to(output.dtype)
        return output


def _load(name: str) -> tuple[Any, Any]:
    AttentionInterface.register(ATTENTION, tree_attention)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in ARCHITECTURES:
            raise LoraEnsError(
                f"its architecture is {config.model_type!r}, not {' or '.join(ARCHITECTURES)}."
            )
        tokenizer = AutoTokenizer.from_pretrained(name)
        if tokenizer.eos_token_id is None:
            raise LoraEnsError("its tokenizer has no end-of-text token to end answers with.")
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, attn_implementation=ATTENTION, use_safetensors=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise LoraEnsError(f"Cannot load the backbone {name!r}: {first_line(error)}") from error
    return tokenizer, model


def _cache_shape(config: Any) -> tuple[int, int, int]:
    """Layers, key heads and head size."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return config.num_hidden_layers, heads, size


def _fingerprint(model: nn.Module) -> str:
    """A hash of evenly spaced values of every weight. It tells backbones apart under any name."""
    summary = hashlib.sha256()
    for _, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        summary.update(weight.detach().flatten()[:: weight.numel() // 251 + 1].numpy().tobytes())
    return summary.hexdigest()[:16]


def _swap_layers(model: Any, route: Route) -> dict[str, StackedLinear]:
    """Swap in our layers. Return the linear ones, the head apart, under the names that PEFT knows."""
    layers = {}
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings():
            weight = module.weight.data
            if isinstance(module, Conv1D):  # in place: a copy would stay resident beside the mapped file
                weight = weight.view(weight.shape[::-1]).copy_(
                    weight.T.clone(memory_format=torch.contiguous_format)
                )
            layers[name] = StackedLinear(name, weight, module.bias, route)
            model.set_submodule(name, layers[name])
        elif isinstance(module, NewGELUActivation):
            model.set_submodule(name, Gelu())
    return layers
