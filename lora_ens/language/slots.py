"""A CPU's layout of attention: each key and value is written once, to its node's slot."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.language.blocks import Blocks
from lora_ens.language.long import Long, are_long
from lora_ens.language.paths import Paths
from lora_ens.language.tree import Lane, Tree

# In units of one query meeting one key in a block: the same along a path, and copying a key into a block.
PATH_COST, COPY_COST = 4, 30


class Slots:
    """The layout of one pass. `starts` gives each lane's first unread node among the flat tokens."""

    def __init__(self, trees: Sequence[Tree], starts: Mapping[Lane, int]) -> None:
        self.arena = trees[0].arena
        self.contexts = [(tree, starts[tree.lanes[0]]) for tree in trees if tree.is_context]
        slots = np.arange(sum(tree.unread for tree in trees))
        for lane, start in starts.items():
            if self.arena is None:  # read once and never extended, so the pass's own keys are all there are
                lane.addresses = list(range(start, start + len(lane.tokens)))
            slots[start : start + len(lane.unread)] = lane.addresses[lane.read :]
        self.slots = torch.from_numpy(slots)
        along_paths = PATH_COST * sum(lane.depth(node) + 1 for lane in starts for node in lane.unread)
        way = Long if are_long(trees) else Paths if along_paths < sum(map(_block_cost, trees)) else Blocks
        self.layout = way(trees, starts)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[tokens, heads, size] each -> the same for the output."""
        query, key, value = query.float(), key.float(), value.float()
        for tree, start in self.contexts:
            span = slice(start, start + len(tree.lanes[0].tokens))
            keys, values = (F.pad(x[span].transpose(0, 1), (0, 0, 0, 1)).contiguous() for x in (key, value))
            tree.cache[layer] = keys, values
        if self.arena is not None:
            keys, values = self.arena[layer]
            key, value = keys.index_copy_(0, self.slots, key), values.index_copy_(0, self.slots, value)

        def fetch(tree: Tree, addresses: list[int]) -> list[Tensor]:
            own = [x[addresses].transpose(0, 1) for x in (key, value)]
            before = tree.context.cache[layer] if tree.context else ()
            return [torch.cat([old[:, :-1], x], dim=1) for old, x in zip(before, own)] or own

        with torch.autocast("cpu", enabled=False):
            if isinstance(self.layout, Long):
                return self.layout.attend(query, fetch, scale)
            return self.layout.attend(layer, query, key, value, scale)


def _block_cost(tree: Tree) -> int:
    lengths = [len(lane.tokens) for lane in tree.lanes.values() if lane.unread]
    return len(lengths) * (max(lengths) * (tree.width + COPY_COST) + tree.start * COPY_COST)
