"""How long training will take."""

from collections.abc import Sequence
from functools import cache
from timeit import repeat

import torch

from lora_ens.data.tokenization import Tokens
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.matmul import matmul
from lora_ens.training.schedule import Schedule

EFFICIENCY = 0.6  # the share of the matmul rate that training reaches
SECONDS_A_BLOCK = 0.003  # of each step, whatever its size: the cost of the calls
ANSWERING_COST = 1.2  # of calibrating on an example, in forward passes of it


@cache
def _seconds_a_multiplication(device: torch.device, dtype: torch.dtype) -> float:
    side = 1024 if device.type == "cpu" else 4096
    x = torch.ones(side, side, device=device, dtype=dtype)
    return min(repeat(lambda: matmul(x, x)[0, 0].item(), number=1, repeat=4)) / side**3


def estimated_seconds(
    backbone: Backbone, members: int, schedule: Schedule, answers: Sequence[Tokens], epochs: int
) -> tuple[float, float]:
    """To train, and to calibrate on one example."""
    prompts = schedule.prompts
    per_weight = _seconds_a_multiplication(backbone.device, backbone.dtype) / EFFICIENCY
    per_token = per_weight * sum(layer.weight.shape.numel() for layer in backbone.layers.values())
    frozen = per_token * sum(map(len, {prompt.frozen for prompt in prompts}))
    each = per_token * sum(len(prompt.adapted) + len(answer) - 1 for prompt, answer in zip(prompts, answers))
    each += per_weight * backbone.head.weight.numel() * sum(map(len, answers))
    calls = len(schedule) * backbone.depth * SECONDS_A_BLOCK
    return epochs * (frozen + 2 * members * each) + calls, ANSWERING_COST * (frozen + members * each) / len(
        prompts
    )
