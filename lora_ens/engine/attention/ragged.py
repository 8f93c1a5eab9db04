"""Products between queries and just the keys that each sees, read where they lie."""

import warnings
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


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
