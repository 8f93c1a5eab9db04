"""How long training will take."""

import time
from collections.abc import Callable, Sequence

import torch

from lora_ens.language.backbone import Backbone
from lora_ens.language.product import product
from lora_ens.language.template import Prompt
from lora_ens.language.tree import Tokens

EFFICIENCY = 0.6  # the share of the matrix-product rate that training reaches
SECONDS_A_BLOCK = 0.003  # of each step, whatever its size: the cost of the calls
ANSWERING_COST = 1.2  # of calibrating on an example, in forward passes of it


def product_rate(
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    repeats: int = 3,
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = product,
) -> float:
    """Floating-point operations a second, at best."""
    side = 1024 if device.type == "cpu" else 4096
    x, seconds = torch.rand(side, side, device=device, dtype=dtype), []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        multiply(x, x)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)


def operations(
    backbone: Backbone, prompts: Sequence[Prompt], answers: Sequence[Tokens]
) -> tuple[float, float]:
    """Of one forward pass over these examples: for the frozen contexts, and for each member."""
    body = 2.0 * sum(layer.weight.shape.numel() for layer in backbone.layers.values())
    frozen = sum(map(len, {prompt.frozen for prompt in prompts}))
    adapted = sum(len(prompt.adapted) + len(answer) - 1 for prompt, answer in zip(prompts, answers))
    return body * frozen, body * adapted + 2.0 * backbone.head.weight.numel() * sum(map(len, answers))


def estimate(
    backbone: Backbone,
    members: int,
    prompts: Sequence[Prompt],
    answers: Sequence[Tokens],
    steps: int,
    epochs: int,
) -> tuple[float, float]:
    """Seconds to train, and to calibrate on one example."""
    frozen, each = operations(backbone, prompts, answers)
    rate = EFFICIENCY * product_rate(backbone.device, backbone.dtype)
    training = (
        epochs * (frozen + 2 * members * each) / rate + steps * backbone.cache_shape[0] * SECONDS_A_BLOCK
    )
    return training, ANSWERING_COST * (frozen + members * each) / rate / len(prompts)
