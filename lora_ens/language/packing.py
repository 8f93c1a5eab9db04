"""Frozen weights held in fewer bits, and unpacked for each product.

Only weights are rounded. Rounding activations too, as LLM.int8 does, would make an answer depend on the
prompts beside it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.config import Precision
from lora_ens.errors import LoraEnsError


class Packed(NamedTuple):
    shape: torch.Size  # [out, in]
    unpack: Callable[[], Tensor]

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _Product.apply(x, self, bias)


def pack_weight(weight: Tensor, precision: Precision) -> Packed:
    if precision == "bf16":
        rounded = weight.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
        return Packed(weight.shape, lambda: rounded)
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise LoraEnsError(
            f"The precision {precision} needs bitsandbytes: pip install bitsandbytes"
        ) from error
    if precision == "int8":
        codes, scales, _ = functional.int8_vectorwise_quant(weight.contiguous().half())
        steps = scales[:, None] / 127
        return Packed(weight.shape, lambda: codes * steps)
    codes, state = functional.quantize_4bit(weight.contiguous().float(), quant_type="nf4")
    return Packed(weight.shape, lambda: functional.dequantize_4bit(codes, state))


class _Product(torch.autograd.Function):
    """It unpacks again for the gradient. Autograd would keep every layer's unpacked weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        ctx.packed, weight = packed, packed.unpack()
        return F.linear(x, weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0] @ ctx.packed.unpack().to(grads[0].dtype), None, None
