"""Attention over a frozen context and a lane's own nodes at once. The context is never copied for a lane.

Queries, which come scaled, keys and values are [heads, lanes, nodes, size]. The context's have one lane.
"""

from typing import Any

import torch
from torch import Tensor

# With this many queries a lane, fused attention is the faster.
WIDE = 32


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *context: Tensor) -> Tensor:
    plain = query.shape[2] < WIDE or query.requires_grad or key.requires_grad or value.requires_grad
    way = _Joint.apply if plain or query.device.type != "cpu" else _fused
    return way(query.contiguous(), key, value, bias, *context)


class _Joint(torch.autograd.Function):
    """One softmax over both. Autograd's gradient of the same steps takes twice as long."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        to_context = torch.bmm(query.flatten(1, 2), keys[:, 0].mT).unflatten(1, query.shape[1:3])
        weights = torch.cat([to_context, (query @ key.mT).add_(bias)], dim=3).softmax(dim=3).to(value.dtype)
        on_context, on_own = weights.tensor_split([keys.shape[2]], dim=3)
        output = on_own @ value
        output.flatten(1, 2).baddbmm_(on_context.flatten(1, 2), values[:, 0])
        ctx.save_for_backward(query, key, value, keys, values, on_context.flatten(1, 2), on_own, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, keys, values, on_context, on_own, output = ctx.saved_tensors
        grad = grads[0].contiguous()
        mean = (grad * output).sum(dim=3, keepdim=True)  # of the weights' gradients, under the weights
        to_context = torch.bmm(grad.flatten(1, 2), values[:, 0].mT).sub_(mean.flatten(1, 2)).mul_(on_context)
        to_own = (grad @ value.mT).sub_(mean).mul_(on_own)
        to_query = to_own @ key
        to_query.flatten(1, 2).baddbmm_(to_context, keys[:, 0])
        return to_query, to_own.mT @ query, on_own.mT @ grad, None, None, None


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """With no gradient: each part is attended apart, then weighted by its share of the softmax."""
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    own, own_mass = fused(query, key, value, attn_mask=bias, scale=1.0)
    shared, mass = fused(query.flatten(1, 2)[:, None], keys, values, scale=1.0)
    share = (mass.reshape(own_mass.shape) - own_mass).sigmoid_()
    return own.lerp_(shared.reshape(own.shape), share[..., None].to(own.dtype))
