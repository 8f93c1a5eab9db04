"""The state of the forward pass in progress, which the layers read. The backbone itself holds no adapter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lora_ens.engine.preemption import pause

# Up to this many rows, a CPU loses less to padding than to a pair of matmuls for each member.
PADDED_UP_TO = 256

Dropout = dict[int, tuple[float, int]]  # by member: its rate, and the seed of its masks in this pass


class Factors(NamedTuple):
    """One layer's adapters, for all members: the update is scale * (x @ a.T) @ b."""

    a: Tensor  # [members, rank, in]
    b: Tensor  # [members, rank, out]
    scale: Tensor  # [members, 1, 1]


@dataclass
class Segments:
    """Which member each token belongs to. Tokens are ordered by member, so a count for each says it."""

    counts: list[int]
    device: torch.device

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        ends = enumerate(zip(self.counts, accumulate(self.counts)))
        return [(member, slice(end - count, end)) for member, (count, end) in ends if count]

    @property
    def masked(self) -> bool:
        """On an accelerator, calls cost more than arithmetic."""
        return self.device.type != "cpu"

    @cached_property
    def padding(self) -> tuple[Tensor, Tensor] | None:
        """Of a rectangle with a row for each member, if it pays: each cell's token, and each token's cell."""
        members, width = len(self.counts), max(self.counts)
        if members * width > PADDED_UP_TO or 3 * len(self.spans) < members:
            return None
        used = (torch.arange(width) < torch.tensor(self.counts)[:, None]).flatten().to(self.device)
        return (used.cumsum(0) - 1).clamp(min=0), used.nonzero()[:, 0]

    @cached_property
    def present(self) -> slice:
        """The members from the first to the last that has a token."""
        return slice(self.spans[0][0], self.spans[-1][0] + 1)

    @cached_property
    def mask(self) -> Tensor:
        """[tokens, present members, 1]: true where the token is the member's."""
        counts = torch.tensor(self.counts[self.present])
        rows = torch.eye(len(counts), dtype=torch.bool).repeat_interleave(counts, dim=0)
        return rows[..., None].to(self.device)


@dataclass(frozen=True)
class ForwardContext:
    factors: dict[str, Factors]
    segments: Segments
    wanted: Tensor  # the tokens whose final states are needed
    wanted_segments: Segments
    dropout: Dropout
    recompute: bool  # gradient checkpointing
    blocks: range  # those to run
    entering: Tensor | None = None  # [tokens, hidden]: the input of the first, if that is not block 0
    leaving: list[Tensor] = field(default_factory=list)  # gets the input of the block after the last

    @contextmanager
    def active(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)


CURRENT: ContextVar[ForwardContext] = ContextVar("current")


def run_block(number: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A block's forward pass. Under gradient checkpointing it runs again in backward, in the same state."""
    pause()
    current = CURRENT.get()
    if number == current.blocks.stop:
        current.leaving.append(hidden[0])
    if number not in current.blocks:
        return hidden
    if number == current.blocks.start and current.entering is not None:
        hidden = current.entering[None]
    if not current.recompute:
        return forward(hidden, *args, **kwargs)
    return checkpoint(current.active()(forward), hidden, *args, use_reentrant=False, **kwargs)


class WantedOnly(nn.Module):
    """The last block's MLP feeds no later key or value, so it runs only where a state is wanted."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, hidden: Tensor) -> Tensor:
        current, output = CURRENT.get(), torch.zeros_like(hidden)
        if len(current.wanted):
            with replace(current, segments=current.wanted_segments).active():
                output[:, current.wanted] = self.mlp(hidden[:, current.wanted]).to(output.dtype)
        return output
