"""GPT-2's activation, in the form that runs fastest."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_CACHED_NUMBERS = 2**18
BY_SIGMOID = True


class Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if BY_SIGMOID and x.device.type == "cpu":
            return _BySigmoid.apply(x)
        return F.gelu(x, approximate="tanh")


class _BySigmoid(torch.autograd.Function):
    """(1 + tanh(u)) / 2 = sigmoid(2u), and torch's CPU sigmoid is much the faster of the two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        # With no gradient to take, x is a linear layer's output that nothing else reads.
        y = torch.empty_like(x) if ctx.needs_input_grad[0] else x
        linear = torch.tensor(_LINEAR, dtype=torch.float32)
        for part, out in zip(x.view(-1).split(_CACHED_NUMBERS), y.view(-1).split(_CACHED_NUMBERS)):
            part = part.float()
            torch.mul(part, torch.addcmul(linear, part, part, value=_CUBIC).mul_(part).sigmoid_(), out=out)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward(grads[0], ctx.saved_tensors[0], approximate="tanh")
