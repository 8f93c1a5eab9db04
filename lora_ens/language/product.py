"""The product with a frozen weight. On x86 it goes to oneDNN, which beats the default BLAS at few rows,
and at any size on AMD's CPUs."""

import os
import platform
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# oneDNN and torch each keep code for the last 1,024 shapes, at 0.6 MB a shape. Making it again is quick.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "12")


@cache
def _onednn_takes(dtype: torch.dtype) -> bool:
    """It has no code for half precision on a CPU with only AVX2."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return not name or getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def uses_onednn(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    return ONEDNN and device.type == "cpu" and _onednn_takes(dtype)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out], in the weight's type and with no gradient."""
    x, bias = x.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    if uses_onednn(x.device, x.dtype):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Weight(NamedTuple):
    """However it is held, `unpack` gives it as `product` takes it."""

    shape: torch.Size  # [out, in]
    unpack: Callable[[], Tensor]

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return (
            _Product.apply(x, self, bias) if x.requires_grad else product(x, self.unpack(), bias).to(x.dtype)
        )


class _Product(torch.autograd.Function):
    """It unpacks again for the gradient. Autograd would keep every layer's unpacked weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(x, weight.unpack(), bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return product(grads[0], ctx.weight.unpack().to_dense().T).to(grads[0].dtype), None, None
