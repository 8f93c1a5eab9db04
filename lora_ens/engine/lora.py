"""A frozen linear layer that adds, to each token, the LoRA update of that token's member."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ens.data import seed_for
from lora_ens.engine.forward_context import CURRENT, Factors, ForwardContext, Segments
from lora_ens.engine.matmul import Weight, linear

# In bf16, a CPU gains by one matmul for all members while their ranks sum to no more than this.
MASKED_RANKS = 128


class StackedLinear(nn.Module):
    def __init__(self, name: str, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.name, self.weight, self.bias = name, weight, bias  # weight: [out, in]

    def forward(self, hidden: Tensor) -> Tensor:
        x, current = hidden.flatten(0, -2), CURRENT.get(None)
        if torch.is_autocast_enabled(device := x.device.type):
            x = x.to(torch.get_autocast_dtype(device))
        y = linear(x, self.weight, self.bias)
        if current and (factors := current.factors.get(self.name)):
            y = _add_updates(y, self._dropped(x, current), factors, current.segments)
        return y.view(*hidden.shape[:-1], -1)

    def _dropped(self, x: Tensor, current: ForwardContext) -> Tensor:
        """Masks depend only on their seeds, so a recomputed block meets the same ones."""
        if not current.dropout:
            return x
        keep, generator = torch.ones_like(x), torch.Generator(x.device)
        for member, span in current.segments.spans:
            if member in current.dropout:
                rate, seed = current.dropout[member]
                generator.manual_seed(seed_for(seed, self.name))
                keep[span].bernoulli_(1 - rate, generator=generator).div_(1 - rate)
        return x * keep


def _add_updates(y: Tensor, x: Tensor, factors: Factors, segments: Segments) -> Tensor:
    """y += scale * x @ a.T @ b, with the factors of each token's owner."""
    a, b, scale = factors
    if segments.masked or (
        y.dtype == torch.bfloat16 and len(a[segments.present]) * a.shape[1] <= MASKED_RANKS
    ):
        a, b, scale = (own[segments.present].to(y.dtype) for own in factors)  # each acts on every token
        low = F.linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2])
        return y.addmm_((low * segments.mask * scale[..., 0]).flatten(1), b.flatten(0, 1))
    a, b = a.to(y.dtype), b.to(y.dtype)
    if segments.padding:
        tokens, cells = segments.padding
        low = torch.bmm(x.index_select(0, tokens).view(len(a), -1, x.shape[1]), a.mT).mul_(scale)
        return y.add_(torch.bmm(low, b).flatten(0, 1).index_select(0, cells))
    return _AddBySpan.apply(y, x, a, b, scale.flatten().tolist(), segments.spans)


class _AddBySpan(torch.autograd.Function):
    """y[span] += scale * x[span] @ a.T @ b, in place. Autograd would copy all of y for each span."""

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        scale: list[float],
        spans: list[tuple[int, slice]],
    ) -> Tensor:
        low = x.new_empty(len(x), a.shape[1])
        for member, span in spans:
            torch.mm(x[span], a[member].T, out=low[span])
            y[span].addmm_(low[span], b[member], alpha=scale[member])
        ctx.mark_dirty(y)
        ctx.save_for_backward(x, a, b, low)
        ctx.scale, ctx.spans = scale, spans
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), (x, a, b, low) = grads, ctx.saved_tensors
        dx, da, db = torch.empty_like(x), torch.zeros_like(a), torch.zeros_like(b)
        for member, span in ctx.spans:
            dlow = (dy[span] @ b[member].T) * ctx.scale[member]
            db[member].addmm_(low[span].T, dy[span], alpha=ctx.scale[member])
            da[member].addmm_(dlow.T, x[span])
            torch.mm(dlow, a[member], out=dx[span])
        return dy, dx, da, db, None, None
