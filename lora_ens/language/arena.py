"""One block of memory that holds the caches of batch after batch, with a slot for each node.

Left to the allocator, caches of ever different sizes fragment the heap to about twice their total.
"""

import math
from collections.abc import Collection
from functools import reduce
from itertools import islice
from operator import or_

import numpy as np
import torch

from lora_ens.language.backbone import Backbone
from lora_ens.language.tree import Lane, Tree

FIRST_SLOTS = 4096  # those that are never touched take no memory


class Arena:
    def __init__(self, backbone: Backbone, limit: int) -> None:
        self.backbone, self.limit = backbone, limit
        self.token_bytes = 2 * math.prod(backbone.cache_shape) * torch.float32.itemsize
        self.touched = 0  # slots
        self._block = self._empty(0)

    def place(self, trees: Collection[Tree], last: bool = False) -> None:
        """Give their unread nodes the lowest free slots. Any other tree's cache may be overwritten.

        If these are their `last` nodes, so may whatever none of them attends to.
        """
        lanes = [lane for tree in trees for lane in tree.lanes.values()]
        taken = [address for lane in lanes for address in (_attended(lane) if last else lane.addresses)]
        needed = len(taken) + sum(len(lane.unread) for lane in lanes)
        if needed > self._block.shape[2]:
            # The limit is passed only when a batch cannot be made smaller.
            slots = min(self.limit, max(FIRST_SLOTS, 2 * needed)) if needed <= self.limit else needed * 9 // 8
            old, self._block = self._block[:, :, : self.touched], self._empty(slots)
            self._block[:, :, : self.touched] = old
        self.touched = max(self.touched, needed)
        free = iter(np.setdiff1d(np.arange(needed), taken).tolist())
        for lane in lanes:
            lane.addresses += islice(free, len(lane.unread))
        for tree in trees:
            tree.arena = self._block

    def _empty(self, slots: int) -> torch.Tensor:
        """[layers, keys and values, slots, heads, size], with each head's slots side by side."""
        layers, heads, size = self.backbone.cache_shape
        return torch.empty(layers, 2, heads, slots, size, dtype=torch.float32).transpose(2, 3)


def _attended(lane: Lane) -> list[int]:
    nodes = reduce(or_, map(lane.ancestors, lane.unread), 0)
    return [address for address, bit in zip(lane.addresses, f"{nodes:b}"[::-1]) if bit == "1"]
