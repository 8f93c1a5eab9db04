"""Attention along each node's own path, for all trees at once. Nothing is padded or masked.

A frozen context is met by all its queries together, and is never copied for a trie. Its keys and values end
in a row of zeros, whose score stands in for the whole path; so one softmax weighs the two against each other.
"""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.engine.attention.interface import Starts
from lora_ens.engine.tree import Tree


class Ragged:
    """Pairs of a query and a slot, ordered by query. A number for each pair is held as [heads, pairs].

    Queries are [heads, queries, size]. Keys and values are [key heads, slots, size]. All are contiguous.
    """

    def __init__(self, counts: Tensor, slots: Tensor, heads: int, key_shape: torch.Size) -> None:
        self.owners = torch.repeat_interleave(counts)
        self.counts = counts.repeat(heads, 1)
        key_heads, self.room = key_shape[:2]
        firsts = torch.arange(key_heads).repeat_interleave(heads // key_heads) * self.room
        self.columns, self.offsets = (firsts[:, None] + slots).flatten(), _offsets(self.counts)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self.pattern = torch.sparse_csr_tensor(
                self.offsets,
                self.columns,
                torch.zeros(len(self.columns), dtype=torch.float32),
                (self.counts.numel(), key_heads * self.room),
                check_invariants=False,  # a query's slots come in any order
            )

    def dots(self, queries: Tensor, keys: Tensor) -> Tensor:
        dots = torch.sparse.sampled_addmm(self.pattern, queries.flatten(0, 1), keys.flatten(0, 1).T)
        return dots.values().view(len(queries), -1)

    def reduce(self, numbers: Tensor, how: str) -> Tensor:
        """[heads, pairs] -> [heads, queries]."""
        return torch.segment_reduce(numbers, how, lengths=self.counts, axis=1, unsafe=True)

    def spread(self, numbers: Tensor) -> Tensor:
        """[heads, queries] -> [heads, pairs]."""
        return numbers.index_select(1, self.owners)

    def sum_by_query(self, weights: Tensor, values: Tensor) -> Tensor:
        sums = _weighted_sums(values, self.columns, self.offsets, weights.flatten())
        return sums.unflatten(0, self.counts.shape)

    def sum_by_slot(self, weights: Tensor, queries: Tensor) -> Tensor:
        order, rows, offsets = self._by_slot
        sums = _weighted_sums(queries, rows, offsets, weights.flatten().index_select(0, order))
        return sums.unflatten(0, (-1, self.room))

    @cached_property
    def _by_slot(self) -> tuple[Tensor, Tensor, Tensor]:
        order = self.columns.argsort(stable=True)
        rows = torch.repeat_interleave(self.counts.flatten())[order]
        return order, rows, _offsets(self.columns.bincount(minlength=self.pattern.shape[1]))


def _offsets(counts: Tensor) -> Tensor:
    return F.pad(counts.flatten().cumsum(0), (1, 0))


def _weighted_sums(vectors: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    table = vectors.detach().flatten(0, 1)
    return F.embedding_bag(
        indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


QUERIES_AT_A_TIME = 128  # of a context, so that their scores stay in the CPU's cache
# Smaller weights would be denormal numbers, which are slow on a CPU.
LEAST_SCORE = -60


class SparseLayout:
    def __init__(self, trees: Sequence[Tree], starts: Starts) -> None:
        places, counts, slots = [], [], []
        self.contexts: list[tuple[Tree, slice]] = []  # with their queries, which are ordered by tree
        first = 0
        for tree in trees:
            end = first + tree.pending
            for trie, padded in zip(tree.tries.values(), tree.visibility()):
                visible = padded[: len(trie.pending)]
                places.append(starts[trie] + np.arange(len(visible)))
                counts.append(visible.sum(axis=1))
                slots.append(np.array(trie.addresses, int)[visible.nonzero()[1]])
            if tree.context:
                firsts = range(first, end, QUERIES_AT_A_TIME)
                self.contexts += [(tree.context, slice(n, min(n + QUERIES_AT_A_TIME, end))) for n in firsts]
            first = end
        self.order, self.counts, self.slots = (
            torch.from_numpy(np.concatenate(own)) for own in (places, counts, slots)
        )
        self.back = self.order.argsort()
        self._pairs: Ragged | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Keys and values are [slots, heads, size]."""
        return _Attend.apply(query, key, value, scale, self, layer)

    def pairs(self, queries: Tensor, keys: Tensor) -> Ragged:
        self._pairs = self._pairs or Ragged(self.counts, self.slots, len(queries), keys.shape)
        return self._pairs

    def by_head(self, x: Tensor) -> Tensor:
        """[tokens, heads, size] -> [heads, queries, size]."""
        return x.index_select(0, self.order).transpose(0, 1).contiguous()

    def by_token(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).contiguous().index_select(0, self.back)


def _bmm(x: Tensor, held: Tensor) -> Tensor:
    """Query heads that share a key head count as further queries."""
    return torch.bmm(x.reshape(len(held), -1, x.shape[2]), held).view(*x.shape[:2], -1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, paths: SparseLayout, layer: int
    ) -> Tensor:
        query = paths.by_head(query).mul_(scale)
        key, value = (x.transpose(0, 1).contiguous() for x in (key, value))
        pairs = paths.pairs(query, key)
        weights = pairs.dots(query, key)
        top = pairs.reduce(weights, "max")
        total = pairs.reduce(weights.sub_(pairs.spread(top)).clamp_(min=LEAST_SCORE).exp_(), "sum")
        output = pairs.sum_by_query(weights.div_(pairs.spread(total)), value)

        mass, share, on_contexts = top + total.log(), torch.ones_like(total), []
        for context, span in paths.contexts:
            keys, values = context.cache[layer]
            scores = _bmm(query[:, span], keys.mT)
            scores[..., -1] = mass[:, span]
            on_context = scores.softmax(dim=2)
            share[:, span] = on_context[..., -1]
            output[:, span].mul_(on_context[..., -1:]).add_(_bmm(on_context, values))
            on_contexts += [on_context] * any(ctx.needs_input_grad)
        ctx.paths, ctx.layer, ctx.scale = paths, layer, scale
        ctx.save_for_backward(query, key, value, weights, share, output, *on_contexts)
        return paths.by_token(output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights, share, output, *on_contexts = ctx.saved_tensors
        paths = ctx.paths
        pairs, grad = paths.pairs(query, key), paths.by_head(grads[0])
        weights = weights * pairs.spread(share)
        mean = torch.linalg.vecdot(grad, output)  # of the weights' gradients, under the weights
        to_scores = pairs.dots(grad, value).sub_(pairs.spread(mean)).mul_(weights)
        to_query = pairs.sum_by_query(to_scores, key)
        for (context, span), on_context in zip(paths.contexts, on_contexts):
            keys, values = context.cache[ctx.layer]
            to_context = _bmm(grad[:, span], values.mT).sub_(mean[:, span, None]).mul_(on_context)
            to_query[:, span].add_(_bmm(to_context, keys))
        to_key, to_value = pairs.sum_by_slot(to_scores, query), pairs.sum_by_slot(weights, grad)
        to_query = paths.by_token(to_query.mul_(ctx.scale))
        return to_query, to_key.transpose(0, 1), to_value.transpose(0, 1), None, None, None
