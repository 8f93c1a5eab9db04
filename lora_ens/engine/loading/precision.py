"""How a frozen weight is held at each precision."""

import mmap

import torch
from torch import Tensor

from lora_ens.engine.int8 import Int8Weight, has_int8_matmul
from lora_ens.engine.matmul import FloatWeight, Weight, packed, uses_onednn
from lora_ens.errors import LoraEnsError
from lora_ens.settings import Precision


def has_bf16_matmul() -> bool:
    """Whether this CPU has instructions for it. Others multiply bf16 far slower than fp32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def multiplies_in_bf16(precision: Precision, device: torch.device) -> bool:
    """Whether a CPU multiplies such weights in bf16."""
    return precision == "bf16" and uses_onednn(device, torch.bfloat16) and has_bf16_matmul()


def fastest_precision(device: torch.device) -> Precision:
    return "w8a8" if has_int8_matmul(device) else "bf16"


def pack_weight(weight: Tensor, precision: Precision, arithmetic: torch.dtype) -> Weight:
    """`weight` is [out, in]. The result shares no memory with it."""
    shape = weight.shape
    if precision == "fp32":
        return _ready(weight.to(arithmetic))
    if precision == "w8a8":
        return Int8Weight(weight)
    if precision == "bf16":
        rounded = weight.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
        if multiplies_in_bf16(precision, weight.device):
            return _ready(rounded)
        return FloatWeight(shape, lambda: rounded.to(arithmetic))
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise LoraEnsError(
            f"The precision {precision} needs bitsandbytes: pip install bitsandbytes"
        ) from error
    if precision == "int8":
        codes, scales, _ = functional.int8_vectorwise_quant(weight.contiguous().half())
        steps = (scales[:, None] / 127).to(arithmetic)
        return FloatWeight(shape, lambda: codes * steps)
    codes, state = functional.quantize_4bit(weight.contiguous().float(), quant_type="nf4")
    return FloatWeight(shape, lambda: functional.dequantize_4bit(codes, state).to(arithmetic))


def _ready(weight: Tensor) -> Weight:
    if uses_onednn(weight.device, weight.dtype):
        weight = packed(_contiguous(weight))
    else:
        weight = weight.clone(memory_format=torch.contiguous_format)
    return FloatWeight(weight.shape, lambda: weight)


def _contiguous(weight: Tensor) -> Tensor:
    """A passing copy outside the heap, where it would leave a hole."""
    return torch.frombuffer(mmap.mmap(-1, weight.nbytes), dtype=weight.dtype).view(weight.shape).copy_(weight)
