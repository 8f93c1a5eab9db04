"""The CPU's KV cache: one block of memory that serves batch after batch, with a slot for each node.

Left to the allocator, caches of ever different sizes fragment the heap to about twice their total.
"""

from collections.abc import Collection
from itertools import islice

import numpy as np
import torch

from lora_ens.engine.attention.interface import Cache
from lora_ens.engine.tree import Tree

FIRST_SLOTS = 4096  # those that are never touched take no memory


class KVCache(Cache):
    def __init__(self, shape: tuple[int, int, int], limit: int) -> None:
        self.shape, self.limit = shape, limit
        self.touched = 0  # slots
        self._block = self._empty(0)

    def place(self, trees: Collection[Tree]) -> None:
        """Give their pending nodes the lowest free slots. Any other tree's cache may be overwritten."""
        tries = [trie for tree in trees for trie in tree.tries.values()]
        taken = [address for trie in tries for address in trie.addresses]
        needed = len(taken) + sum(len(trie.pending) for trie in tries)
        if needed > self._block.shape[2]:
            # The limit is passed only when a batch cannot be made smaller.
            slots = min(self.limit, max(FIRST_SLOTS, 2 * needed)) if needed <= self.limit else needed * 9 // 8
            old, self._block = self._block[:, :, : self.touched], self._empty(slots)
            self._block[:, :, : self.touched] = old
        self.touched = max(self.touched, needed)
        free = iter(np.setdiff1d(np.arange(needed), taken).tolist())
        for trie in tries:
            trie.addresses += islice(free, len(trie.pending))
        for tree in trees:
            tree.kv_cache = self._block

    def _empty(self, slots: int) -> torch.Tensor:
        """[layers, keys and values, slots, heads, size], with each head's slots side by side."""
        layers, heads, size = self.shape
        return torch.empty(layers, 2, heads, slots, size, dtype=torch.float32).transpose(2, 3)
