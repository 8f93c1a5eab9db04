"""Our matrix library, activation and precision, for a PEFT model."""
# ruff: noqa: TID251  # a peer can only be given the engine's own parts

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lora_ens.engine.gelu import Gelu
from lora_ens.engine.int8 import Int8Head
from lora_ens.engine.loading.memory import discard
from lora_ens.engine.loading.precision import pack_weight
from lora_ens.engine.matmul import FloatWeight, Weight, linear
from lora_ens.settings import Precision


def _forward(weight: Weight, bias: Tensor | None, x: Tensor) -> Tensor:
    return linear(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def tune(model: Any, precision: Precision, training: bool) -> None:
    """In place. As in the engine, the adapters' own matmuls stay with torch, and a head trains in fp32."""
    head, arithmetic = model.get_output_embeddings(), torch.float32
    if precision != "fp32" and model.device.type == "cuda":
        model.to(arithmetic := torch.bfloat16)
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, Gelu())
        elif type(module) in (nn.Linear, Conv1D) and "lora_" not in name and module.weight.is_cpu:
            data = module.weight.data
            held: Any
            if module is not head:
                held = pack_weight(data.T if type(module) is Conv1D else data, precision, arithmetic)
                discard(data)
            elif precision == "w8a8" and not training:
                held = Int8Head(data)
            else:
                held = FloatWeight(data.shape, data.detach)
            module.forward = partial(_forward, held, module.bias)
