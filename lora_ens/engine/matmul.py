"""Matmul with a frozen weight.

On x86 it goes to oneDNN, which beats the default BLAS at few rows, and at any size on AMD's CPUs. torch's
operators for it are private, so each type is tried once, and F.linear serves where they fail.
"""

import os
import platform
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
# There the default BLAS matches oneDNN, and needs no repacking of a transposed weight.
AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"
TYPICAL_ROWS = 128
# oneDNN and torch each keep code for the last 1,024 shapes, at 0.6 MB a shape. A training pass in bf16 has
# about 40, and compiling them again at each block would double its time on a CPU with AMX.
CACHE_LIMITS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "48", "LRU_CACHE_CAPACITY": "12"}


def packed(weight: Tensor) -> Tensor:
    """In oneDNN's layout, which it would otherwise make at each call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _onednn_takes(dtype: torch.dtype) -> bool:
    """The limits are read at a thread's first matmul and have no setter, so they are set just for that."""
    os.environ.update(unset := {name: own for name, own in CACHE_LIMITS.items() if name not in os.environ})
    x = torch.arange(4, dtype=dtype, device="cpu").view(2, 2)
    try:
        return torch.equal(_onednn(x, packed(x), x[1]), F.linear(x, x, x[1]))
    except (AttributeError, RuntimeError, TypeError):  # as for bf16 on a CPU with only AVX2
        return False
    finally:
        for name in unset:
            os.environ.pop(name, None)


class _Checks(threading.local):
    def __init__(self) -> None:
        self.onednn_takes = cache(_onednn_takes)


_checks = _Checks()


def uses_onednn(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    return ONEDNN and device.type == "cpu" and _checks.onednn_takes(dtype)


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out], in the weight's type and with no gradient."""
    x, bias = x.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    if uses_onednn(x.device, x.dtype):
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


class Weight(Protocol):
    """A frozen weight, however it is held."""

    @property
    def shape(self) -> torch.Size:
        """[out, in]."""

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def transposed_product(self, gradient: Tensor) -> Tensor: ...


class FloatWeight(NamedTuple):
    """`unpack` gives it as `matmul` takes it."""

    shape: torch.Size
    unpack: Callable[[], Tensor]

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return matmul(x, self.unpack(), bias)

    def transposed_product(self, gradient: Tensor) -> Tensor:
        weight = self.unpack().to_dense()
        if AVX2_ONLY and weight.is_cpu:
            return gradient.to(weight.dtype) @ weight
        return matmul(gradient, weight.T)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """[rows, in] -> [rows, out] in the type of `x`, which alone gets a gradient."""
    return _Linear.apply(x, weight, bias) if x.requires_grad else weight.product(x, bias).to(x.dtype)


class _Linear(torch.autograd.Function):
    """It unpacks again for the gradient. Autograd would keep every layer's unpacked weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return weight.product(x, bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.weight.transposed_product(grads[0]).to(grads[0].dtype), None, None
