"""One block of memory that holds the caches of batch after batch.

Left to the allocator, caches of ever different sizes fragment the heap to about twice their total.
"""

import math
from collections.abc import Collection

import torch

from lora_ens.language.backbone import Backbone
from lora_ens.language.tree import Tree

SPARE_SLOTS = 32


class Arena:
    def __init__(self, backbone: Backbone, limit: int) -> None:
        self.backbone, self.limit = backbone, limit
        self._block = torch.empty(0, 2, 0, 0, 0)  # [layers, keys and values, tokens, heads, head size]
        self.token_bytes = 2 * math.prod(backbone.cache_shape) * backbone.dtype.itemsize
        self._used = 0  # of its tokens; the rest hold anything

    def place(self, trees: Collection[Tree], aim: int) -> None:
        """See that each tree has slots for its unread nodes. Any other tree's cache may be overwritten."""
        if all(tree.slots >= tree.slots_needed for tree in trees):
            return
        needed = sum(len(tree.lanes) * tree.slots_needed for tree in trees)
        room = aim if needed <= aim else needed * 17 // 16
        if needed <= self.limit:  # it is passed only when a batch cannot be made smaller
            room = min(room, self.limit)
        for tree in trees:
            tree.slots = min(tree.slots_needed * room // needed, 2 * tree.slots_needed + SPARE_SLOTS)
        sizes = [len(tree.lanes) * tree.slots for tree in trees]
        total = sum(sizes)
        layers, heads, size = self.backbone.cache_shape
        if total > self._block.shape[2]:
            # A small call takes only what it uses. A large one takes all, so that later batches reuse the
            # block; what they never touch takes no memory on a CPU.
            shape = layers, 2, max(room, self.limit) if 2 * total > room else total, heads, size
            self._block = torch.empty(shape, dtype=self.backbone.dtype, device=self.backbone.device)
            self._used = 0

        # Trees move within the block, so one layer at a time is copied out and back.
        kept = {tree: torch.stack(tree.cache[0]) for tree in trees if tree.cache}
        for layer, own in enumerate(self._block[:, :, :total]):
            for tree, old in kept.items():
                torch.stack(tree.cache[layer], out=old)
            own[:, self._used :].zero_()  # a masked slot enters the product, so it must be finite
            for tree, part in zip(trees, own.split(sizes, dim=1)):
                new = part.view(2, heads, len(tree.lanes), tree.slots, size)
                if tree in kept:
                    used = min(tree.slots, kept[tree].shape[3])
                    new[:, :, :, :used] = kept[tree][:, :, :, :used]
                tree.cache[layer] = new[0], new[1]
        self._used = max(self._used, total)
