"""The CPU's attention backend: each key and value is written once, to its node's slot."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.engine.attention.chunked import ChunkedLayout, are_long
from lora_ens.engine.attention.interface import Backend, Layout, Starts
from lora_ens.engine.attention.kv_cache import KVCache, Shape, slots_of
from lora_ens.engine.attention.sparse import SparseLayout
from lora_ens.engine.tree import Tree

# In units of one query meeting one key in a block: the same along a path, and copying a key into a block.
PATH_COST, COPY_COST = 4, 30


class CpuBackend(Backend):
    # Enough for full-speed matmuls, while activations stay small beside the cache.
    pass_tokens = training_tokens = 1024
    batch_tokens, batch_answers = 4096, 52

    def layout(self, trees: Sequence[Tree], starts: Starts) -> Layout:
        return CpuLayout(trees, starts, self.softcap)

    def cache(self, shape: Shape, limit: int, dtype: torch.dtype) -> KVCache:
        return KVCache(shape, limit, self.device, torch.float32)


class CpuLayout:
    def __init__(self, trees: Sequence[Tree], starts: Starts, softcap: float | None) -> None:
        self.kv_cache, self.slots = trees[0].kv_cache, torch.from_numpy(slots_of(trees, starts))
        self.contexts = [(tree, starts[tree.tries[0]]) for tree in trees if tree.is_context]
        along_paths = PATH_COST * sum(trie.depth(node) + 1 for trie in starts for node in trie.pending)
        sparse = along_paths < sum(map(_block_cost, trees)) and not (softcap or are_long(trees))
        self.layout = SparseLayout(trees, starts) if sparse else ChunkedLayout(trees, starts, softcap)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = query.float(), key.float(), value.float()
        for tree, start in self.contexts:
            span = slice(start, start + len(tree.tries[0].tokens))
            keys, values = (F.pad(x[span].transpose(0, 1), (0, 0, 0, 1)).contiguous() for x in (key, value))
            tree.cache[layer] = keys, values
        if self.kv_cache is not None:
            keys, values = self.kv_cache[layer]
            key, value = keys.index_copy_(0, self.slots, key), values.index_copy_(0, self.slots, value)

        def fetch(tree: Tree, addresses: list[int]) -> list[Tensor]:
            own = [x[addresses].transpose(0, 1) for x in (key, value)]
            before = tree.context.cache[layer] if tree.context else ()
            return [torch.cat([old[:, :-1], x], dim=1) for old, x in zip(before, own)] or own

        with torch.autocast("cpu", enabled=False):
            if isinstance(self.layout, ChunkedLayout):
                return self.layout.attend(query, fetch, scale)
            return self.layout.attend(layer, query, key, value, scale)


def _block_cost(tree: Tree) -> int:
    lengths = [len(trie.tokens) for trie in tree.tries.values() if trie.pending]
    return len(lengths) * (max(lengths) * (tree.width + COPY_COST) + tree.start * COPY_COST)
