"""A frozen linear layer that adds, to each token, the LoRA update of that token's member."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ens.language.product import product

# Up to this many tokens times members, a CPU loses more to calls than to masked arithmetic.
MASKED_UP_TO = 960


class Factors(NamedTuple):
    """One layer's adapters, for all members: the update is scale * (x @ a.T) @ b."""

    a: Tensor  # [members, rank, in]
    b: Tensor  # [members, rank, out]
    scale: Tensor  # [members, 1, 1]


@dataclass
class Owners:
    """Whose each token is. Tokens are ordered by member, so a count for each member says it."""

    counts: list[int]
    device: torch.device

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        ends = enumerate(zip(self.counts, accumulate(self.counts)))
        return [(member, slice(end - count, end)) for member, (count, end) in ends if count]

    @cached_property
    def mask(self) -> Tensor:
        """[tokens, members, 1]: one where the token is the member's."""
        rows = torch.eye(len(self.counts)).repeat_interleave(torch.tensor(self.counts), dim=0)
        return rows[..., None].to(self.device)


@dataclass
class Route:
    """What the layers need to know of the pass in progress. The backbone itself holds no adapter."""

    factors: dict[str, Factors] = field(default_factory=dict)
    owners: Owners = field(default_factory=lambda: Owners([], torch.device("cpu")))
    dropout: dict[int, tuple[float, torch.Generator]] = field(default_factory=dict)  # by member


class StackedLinear(nn.Module):
    def __init__(self, name: str, weight: Tensor, bias: Tensor | None, route: Route) -> None:
        super().__init__()
        self.name, self.route = name, route
        self.weight, self.bias = weight, bias  # weight: [out, in]

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, -2)
        y = product(x, self.weight, self.bias)
        if factors := self.route.factors.get(self.name):
            x, owners = self._dropped(x).to(y.dtype), self.route.owners
            a, b, scale = (tensor.to(y.dtype) for tensor in factors)
            if len(x) * len(a) <= MASKED_UP_TO or x.device.type != "cpu":
                # Calls cost more than arithmetic here: apply every adapter to every token, then mask.
                low = F.linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2])
                y.addmm_((low * owners.mask * scale[..., 0]).flatten(1).to(y.dtype), b.flatten(0, 1))
            else:
                y = _AddBySpan.apply(y, x, a, b, scale.flatten().tolist(), owners.spans)
        return y.unflatten(0, hidden.shape[:-1])

    def _dropped(self, x: Tensor) -> Tensor:
        if not self.route.dropout:
            return x
        keep = torch.ones_like(x)
        for member, span in self.route.owners.spans:
            if member in self.route.dropout:
                rate, generator = self.route.dropout[member]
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
