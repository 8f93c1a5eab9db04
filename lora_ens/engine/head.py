"""The vocabulary head. It runs only at answer positions, in chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vecdot

from lora_ens.engine.int8 import Int8Head
from lora_ens.engine.matmul import matmul
from lora_ens.engine.preemption import pause

# 13 MB of logits a matmul: enough rows for most of its speed. Larger blocks leave larger holes in the heap.
MATMUL_LOGITS = 3_300_000
TRAINING_LOGITS = 6_600_000
ACCELERATOR_FACTOR = 32


Step = tuple[int, float, float]  # a token, its raw log-probability, and the entropy of the raw distribution
TokenScore = list[float]  # on one token: the fields of `Evidence`, in its order, 2 * members + 2 numbers


class Head(NamedTuple):
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    transform: Callable[[Tensor], Tensor] | None = None  # what the architecture does to logits
    quantised: Int8Head | None = None  # for answering. Its gradient would lose the many small probabilities.

    def logprobs(self, states: Tensor, multiple: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """[rows, hidden] -> some rows at a time, in a `multiple`, with their [rows, vocabulary]."""
        size = _rows(self, MATMUL_LOGITS, multiple)
        for start in range(0, len(states), size):
            pause()
            own = states[start : start + size]
            logits = (
                self.quantised.product(own, self.bias)
                if self.quantised
                else matmul(own, self.weight, self.bias)
            )
            logits = self.transform(logits) if self.transform else logits
            yield slice(start, start + len(logits)), torch.log_softmax(logits, 1, out=logits)


def _rows(head: Head, logits: int, multiple: int = 1) -> int:
    logits *= 1 if head.weight.device.type == "cpu" else ACCELERATOR_FACTOR
    return max(1, logits // (len(head.weight) * multiple)) * multiple


def sample(
    head: Head,
    states: Tensor,
    temperature: float,
    streams: Sequence[np.random.Generator],
    places: int = 0,
    members: int = 1,
    constraints: Sequence[Callable[[int, Tensor], int]] = (),
) -> tuple[list[Step], list[TokenScore]]:
    """A step for each state. The first states are those of all `members` at each of so many `places`.

    Their tokens also get scores, for which `score` would need the same matmuls again. Each state's
    constraint, if there are any, takes a token and the log-probabilities, and gives the token to keep.
    """
    steps: list[Step] = []
    scores: list[TokenScore] = []
    for rows, logprobs in head.logprobs(states, members):
        tokens = _gumbel_max(logprobs, temperature, streams[rows]) if temperature else logprobs.argmax(dim=1)
        if constraints:
            kept = [own(*row) for own, row in zip(constraints[rows], zip(tokens.tolist(), logprobs))]
            tokens = tokens.new_tensor(kept)
        chosen, probs = logprobs.gather(1, tokens[:, None])[:, 0], logprobs.exp()
        entropies = -vecdot(probs, logprobs)
        steps += zip(tokens.tolist(), chosen.tolist(), entropies.tolist())
        if (count := min(len(tokens), places * members - rows.start)) > 0:
            here = torch.arange(count, device=tokens.device) // members
            own = (x[:count] for x in (logprobs, probs, entropies))
            scores += _scores(members, here, tokens[:count], *own).tolist()
    return steps, scores


def _gumbel_max(logprobs: Tensor, temperature: float, streams: Sequence[np.random.Generator]) -> Tensor:
    """Gumbel-max over the vocabulary laid out as a square: first a row, then a token in it.

    That takes 2 * sqrt(vocabulary) random numbers. Inverting the cumulative sum would take one, but the
    rounding that differs between batch shapes would then change samples from the tail.
    """
    count, vocabulary = logprobs.shape
    side = math.isqrt(vocabulary - 1) + 1
    scaled = (logprobs - logprobs.amax(dim=1, keepdim=True)).div_(max(temperature, 1e-20))
    square = F.pad(scaled, (0, side * side - vocabulary), value=-torch.inf).view(count, side, side)
    noise = torch.from_numpy(np.stack([stream.gumbel(size=(2, side)) for stream in streams])).to(logprobs)
    row = (square.logsumexp(dim=2) + noise[:, 0]).argmax(dim=1)
    return row * side + (square[torch.arange(count), row] + noise[:, 1]).argmax(dim=1)


def score(head: Head, states: Tensor, places: Tensor, targets: Tensor) -> list[TokenScore]:
    """On each target, from its place among the states [places, members, hidden]."""
    members = states.shape[1]
    places, order = places.contiguous().sort()
    starts = torch.searchsorted(places, torch.arange(len(states) + 1, device=places.device)).tolist()
    parts = []
    for rows, logprobs in head.logprobs(states.flatten(0, 1), members):
        first, probs = rows.start // members, logprobs.exp()
        own = slice(starts[first], starts[rows.stop // members])
        parts.append(
            _scores(
                members, places[own] - first, targets[order[own]], logprobs, probs, -vecdot(probs, logprobs)
            )
        )
    return torch.cat(parts)[order.argsort()].tolist()


def _scores(members: int, places: Tensor, targets: Tensor, *rows: Tensor) -> Tensor:
    """`rows` are log-probabilities, probabilities and entropies, of all members at each place in turn."""
    logprobs, probs, entropies = (own.unflatten(0, (-1, members)) for own in rows)
    mean = probs.mean(dim=1)
    total = -vecdot(mean, mean.clamp(min=torch.finfo(mean.dtype).tiny).log())
    spread = torch.column_stack([entropies, total, -vecdot(mean, logprobs.mean(dim=1))])
    return torch.cat([logprobs[places, :, targets], spread[places]], dim=1)


@torch.enable_grad()
def _with_slope(transform: Callable[[Tensor], Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
    final = transform(logits := logits.detach().requires_grad_())
    return final.detach(), torch.autograd.grad(final.sum(), logits)[0]


class TokenLosses(torch.autograd.Function):
    """Cross-entropy for each state. The gradient is taken chunk by chunk, so no logits are kept."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Head, targets: Tensor) -> Tensor:
        losses, gradients = [], []
        parts = math.ceil(len(states) / _rows(head, TRAINING_LOGITS))
        for chunk, target in zip(states.tensor_split(parts), targets[:, None].tensor_split(parts)):
            logits = matmul(chunk, head.weight, head.bias)
            logits, slope = _with_slope(head.transform, logits) if head.transform else (logits, None)
            logprobs = logits.log_softmax(dim=1)
            chosen = logprobs.gather(1, target)
            losses.append(-chosen[:, 0])
            if not ctx.needs_input_grad[0]:
                continue
            # The floor keeps denormal numbers, which are slow on a CPU, out of the matmul.
            gradient = logprobs.clamp_(min=-60).exp_().scatter_(1, target, chosen.expm1())
            gradients.append(matmul(gradient if slope is None else gradient * slope, head.weight.T))
        ctx.save_for_backward(torch.cat(gradients) if gradients else None)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grads[0][:, None], None, None
