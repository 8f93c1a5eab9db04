"""What Transformers' blocks call for attention, and what a device's backend provides.

The backbone sees one flat run of tokens with no padding. Only a layout regroups them by tree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ens.engine.attention.kv_cache import KVCache, Shape
from lora_ens.engine.tree import Tree, Trie

Starts = Mapping[Trie, int]  # each trie's first pending node among the flat tokens of a pass


class Layout(Protocol):
    """The attention of one forward pass."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[tokens, heads, size] each -> the same for the output."""


@dataclass(frozen=True)
class Backend:
    device: torch.device
    softcap: float | None  # of attention scores

    # Defaults that suit the device: tokens in a forward pass, in a training pass and in the KV cache.
    pass_tokens: ClassVar[int]
    training_tokens: ClassVar[int]
    batch_tokens: ClassVar[int]
    batch_answers: ClassVar[int]  # more would mainly take memory

    def layout(self, trees: Sequence[Tree], starts: Starts) -> Layout:
        raise NotImplementedError

    def cache(self, shape: Shape, limit: int, dtype: torch.dtype) -> KVCache:
        raise NotImplementedError


def tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] each -> [1, tokens, heads, size]."""
    layer: Any = module.layer_idx
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return layout.attend(layer, query, key, value, options["scaling"])[None], None


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    """Causal where there is no bias, which a soft cap needs. No fused kernel has a soft cap."""
    group = q.shape[1] // k.shape[1]
    if not softcap or bias is None:
        return F.scaled_dot_product_attention(
            q, k, v, bias, 0, bias is None, scale=scale, enable_gqa=group > 1
        )
    k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    return (softcap * (q @ k.mT * scale / softcap).tanh() + bias).softmax(dim=-1).to(v.dtype) @ v
