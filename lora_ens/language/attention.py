"""Attention over trees, called by Transformers' own blocks through `AttentionInterface`.

The backbone sees one flat run of tokens with no padding. Only a layout regroups them by tree.
"""

from typing import Any, Protocol

from torch import Tensor, nn


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[tokens, heads, size] each -> the same for the output."""


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] each -> [1, tokens, heads, size]."""
    layer: Any = module.layer_idx
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return layout.attend(layer, query, key, value, scaling)[None], None
