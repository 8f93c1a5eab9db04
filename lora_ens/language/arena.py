"""One block of memory that holds the caches of batch after batch.

Left to the allocator, caches of ever different sizes fragment the heap to about twice their total.
"""

from collections.abc import Collection

import torch

from lora_ens.language.backbone import Backbone
from lora_ens.language.tree import Tree

SPARE_SLOTS = 32


class Arena:
    def __init__(self, backbone: Backbone, limit: int) -> None:
        self.backbone, self.limit = backbone, limit
        self._block = torch.empty(0, 2, 0, 0, 0)  # [layers, keys and values, tokens, heads, head size]

    def place(self, trees: Collection[Tree], aim: int) -> None:
        """See that each tree has slots for its unread nodes. Any other tree's cache may be overwritten."""
        if all(tree.slots >= tree.slots_needed for tree in trees):
            return
        needed = sum(len(tree.lanes) * tree.slots_needed for tree in trees)
        room = aim if needed <= aim else needed * 5 // 4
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

        for layer, own in enumerate(self._block[:, :, :total]):
            # Trees move within the block, so one layer at a time is copied out and back.
            kept = [torch.stack(tree.cache[layer]) if layer in tree.cache else None for tree in trees]
            own.zero_()  # a masked slot enters the product, so it must be finite
            for tree, part, old in zip(trees, own.split(sizes, dim=1), kept):
                new = part.view(2, heads, len(tree.lanes), tree.slots, size)
                if old is not None:
                    used = min(tree.slots, old.shape[3])
                    new[:, :, :, :used] = old[:, :, :, :used]
                tree.cache[layer] = new[0], new[1]
