"""The KV cache: one block of memory that serves batch after batch, with a slot for each node.

Left to the allocator, caches of ever different sizes fragment the heap to about twice their total.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from lora_ens.engine.tree import Tree, Trie

FIRST_SLOTS = 4096  # those that are never touched take no memory

Shape = tuple[range, int, int]  # the layers that it serves, key heads and head size


class KVCache:
    def __init__(self, shape: Shape, limit: int, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.limit, self.device, self.dtype = shape, limit, device, dtype
        self.layers = shape[0]
        self.touched = 0  # slots
        self._block = self._empty(0)

    def place(self, trees: Collection[Tree]) -> None:
        """Give their pending nodes the lowest free slots. Any other tree's cache may be overwritten."""
        self._place(trees, [], 0)

    def _place(self, trees: Collection[Tree], kept: list[int], more: int) -> Iterator[int]:
        """Leave the `kept` slots alone too, and return so many `more` free ones."""
        tries = [trie for tree in trees for trie in tree.tries.values()]
        taken = kept + [address for trie in tries for address in trie.addresses]
        needed = len(taken) + sum(len(trie.pending) for trie in tries) + more
        if needed > self._block.shape[2]:
            # The limit is passed only when a batch cannot be made smaller.
            slots = min(self.limit, max(FIRST_SLOTS, 2 * needed)) if needed <= self.limit else needed * 9 // 8
            old, self._block = self._block[:, :, : self.touched], self._empty(slots)
            self._block[:, :, : self.touched] = old
        self.touched = max(self.touched, needed)
        free = iter(np.setdiff1d(np.arange(needed), taken).tolist())
        for trie in tries:
            trie.addresses += islice(free, len(trie.pending))
        by_layer = dict(zip(self.layers, self._block))
        for tree in trees:
            tree.kv_cache = by_layer
        return free

    def _empty(self, slots: int) -> torch.Tensor:
        """[layers, keys and values, slots, heads, size], with each head's slots side by side."""
        layers, heads, size = self.shape
        empty = torch.empty(len(layers), 2, heads, slots, size, device=self.device, dtype=self.dtype)
        return empty.transpose(2, 3)


def slots_of(trees: Sequence[Tree], starts: Mapping[Trie, int]) -> NDArray[np.int64]:
    """For each token of a pass. Trees with no cache are read once, so the pass holds all their keys."""
    slots = np.arange(sum(tree.pending for tree in trees))
    for trie, start in starts.items():
        if trees[0].kv_cache is None:
            trie.addresses = list(range(start, start + len(trie.tokens)))
        slots[start : start + len(trie.pending)] = trie.addresses[trie.cached :]
    return slots
