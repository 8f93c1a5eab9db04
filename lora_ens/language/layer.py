"""A frozen linear layer that adds, to each token, the LoRA update of that token's member."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ens.language.product import Weight
from lora_ens.language.route import ROUTE, Route
from lora_ens.seeds import seed_for


class StackedLinear(nn.Module):
    def __init__(self, name: str, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self.name, self.weight, self.bias = name, weight, bias  # weight: [out, in]

    def forward(self, hidden: Tensor) -> Tensor:
        x, route = hidden.flatten(0, -2), ROUTE.get()
        y = self.weight.product(x, self.bias)
        if factors := route.factors.get(self.name):
            x, owners = self._dropped(x, route).to(y.dtype), route.owners
            a, b, scale = (tensor.to(y.dtype) for tensor in factors)
            if owners.masked:  # every adapter acts on every token
                low = F.linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2])
                y.addmm_((low * owners.mask * scale[..., 0]).flatten(1).to(y.dtype), b.flatten(0, 1))
            elif owners.even and not torch.is_grad_enabled():
                low = torch.bmm(x.unflatten(0, (len(a), -1)), a.mT).mul_(scale)
                y.unflatten(0, (len(a), -1)).baddbmm_(low, b)
            elif owners.padding:
                tokens, cells = owners.padding
                low = torch.bmm(x.index_select(0, tokens).unflatten(0, (len(a), -1)), a.mT) * scale
                y.add_(torch.bmm(low, b).flatten(0, 1).index_select(0, cells))
            else:
                y = _AddBySpan.apply(y, x, a, b, scale.flatten().tolist(), owners.spans)
        return y.unflatten(0, hidden.shape[:-1])

    def _dropped(self, x: Tensor, route: Route) -> Tensor:
        """Masks depend only on their seeds, so a recomputed block meets the same ones."""
        if not route.dropout:
            return x
        keep, generator = torch.ones_like(x), torch.Generator(x.device)
        for member, span in route.owners.spans:
            if member in route.dropout:
                rate, seed = route.dropout[member]
                generator.manual_seed(seed_for(seed, self.name))
                keep[span].bernoulli_(1 - rate, generator=generator).div_(1 - rate)
        return x * keep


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
