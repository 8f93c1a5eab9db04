"""Training members that are each an adapter on an encoder's top blocks, with a linear head."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lora_ens.confidence.novelty import scale_of
from lora_ens.data import stream
from lora_ens.data.progress import progress
from lora_ens.engine.encoding.corpus import Corpus
from lora_ens.engine.encoding.encoder import Encoder
from lora_ens.engine.frozen import block_of
from lora_ens.engine.member import Member
from lora_ens.engine.stack import Stack
from lora_ens.errors import LoraEnsError
from lora_ens.settings import AdapterSettings, TrainSettings, require_number
from lora_ens.training.optimising import clip_each, gradient_norms, learning_rate

# Ten members then cost two and a half passes of the backbone.
ADAPTED_SHARE = 1 / 6
SORTED_BATCHES = 32  # under `by_length`, the rows of so many are sorted together

Loss = Callable[[Tensor, list[int]], Tensor]  # of outputs [members, rows, outputs] -> [members, rows]


def first_adapted(encoder: Encoder, wish: int | None) -> int:
    if wish is None:
        return encoder.depth - max(1, int(ADAPTED_SHARE * encoder.depth))
    require_number("first_block", wish, 0, encoder.depth - 1, whole=True)
    return int(wish)


def fresh_member(name: str, encoder: Encoder, first_block: int, rank: int) -> Member:
    layers = [own for own in encoder.layers if block_of(own) >= first_block]
    member = Member.fresh(name, encoder, AdapterSettings(rank, 2 * rank, target_modules=layers))
    return replace(member, config=member.config | {"task_type": "FEATURE_EXTRACTION"})


def standardising(vectors: np.ndarray) -> np.ndarray:
    """The matrix that centres vectors, with a 1 appended to each, and brings them to about length 1."""
    centre, scale = vectors.mean(axis=0), scale_of(vectors)
    scale *= np.sqrt(np.square((vectors - centre) / scale).sum(axis=1).mean()) + 1e-6
    basis = np.diag([*1 / scale, 1]).astype(np.float32)
    basis[-1, :-1] = -centre / scale
    return basis


def epoch_batches(
    rows: np.ndarray, size: int, random: np.random.Generator, lengths: np.ndarray | None
) -> list[np.ndarray]:
    """Given every row's length, those of a batch are about equally long, and so need little padding."""
    shuffled, count = random.permutation(rows), -(-len(rows) // size)
    if lengths is None:
        return np.array_split(shuffled, count)
    runs = np.arange(len(rows)) // (SORTED_BATCHES * size)
    batches = np.array_split(shuffled[np.lexsort([lengths[shuffled], runs])], count)
    return [batches[own] for own in random.permutation(count)]


@torch.enable_grad()
def train_with_heads(
    corpus: Corpus,
    members: Sequence[Member],
    heads: np.ndarray,
    basis: np.ndarray,
    weights: np.ndarray,
    loss: Loss,
    settings: TrainSettings,
    head_rate: float,
    by_length: bool = False,
) -> tuple[list[Member], np.ndarray]:
    """All members meet the same batches, and each weighs the rows by its own `weights` [members, rows].

    `heads` is [members, width + 1, outputs], with the bias last. They move along the columns of `basis`, at
     `head_rate` times the adapters' learning rate.
    """
    stack = Stack(corpus.encoder, members)
    start, directions, shares = (
        torch.tensor(own, dtype=torch.float32, device=corpus.encoder.device)
        for own in (heads, basis, weights)
    )
    change = start.new_zeros(len(members), directions.shape[1], start.shape[2])
    parameters = [own.requires_grad_() for own in (change, *stack.parameters())]
    groups = [{"params": parameters[:1]}, {"params": parameters[1:]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    rows, order = np.flatnonzero(weights.any(axis=0)), stream(members[0].name, "order")
    lengths = np.array(corpus.sizes) if by_length else None
    batches = [
        own
        for _ in range(settings.epochs)
        for own in epoch_batches(rows, settings.batch_size, order, lengths)
    ]
    with progress("Training step", len(batches)) as advance:
        for step, batch in enumerate(batches):
            head = (moved := start + directions @ change).detach().requires_grad_()
            total = 0.0
            for present, own, vectors in corpus.passes(stack, batch.tolist()):
                losses = loss(outputs_of(vectors, head[present]), own) * shares[present, own] / len(batch)
                losses.sum().backward()  # a mean would tie each gradient to the ensemble's size
                total += losses.sum().item()
            moved.backward(head.grad)
            gradients = [own.grad for own in parameters if own.grad is not None]
            if not (norms := gradient_norms(gradients)).isfinite().all():
                raise LoraEnsError(f"Training diverged at step {step + 1}. Lower learning_rate.")
            clip_each(gradients, norms, settings)
            for group, share in zip(optimizer.param_groups, (head_rate, 1)):
                group["lr"] = share * learning_rate(step, len(batches), settings)
            optimizer.step()
            optimizer.zero_grad()
            advance(1, f"(loss {total / len(members):.3f})")
    return stack.unstack(), (start + directions @ change).detach().cpu().numpy()


def outputs_of[Values: (Tensor, np.ndarray)](vectors: Values, heads: Values) -> Values:
    """[members, rows, width] -> [members, rows, outputs]"""
    return vectors @ heads[:, :-1] + heads[:, -1:]
