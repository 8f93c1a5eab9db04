"""Blocks below the first adapter give every member the same states, so they run once for all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_ens.engine.attention.interface import Layout
from lora_ens.engine.tree import Tree, Trie


class Deduplication(NamedTuple):
    blocks: int
    distinct: Tensor  # one of the pass's tokens for each set of equal ones
    copies: Tensor  # for each token, its set

    @classmethod
    def of(
        cls, trees: Sequence[Tree], starts: Mapping[Trie, int], blocks: int, device: torch.device
    ) -> "Deduplication | None":
        if not blocks:
            return None
        paths = np.empty(sum(tree.pending for tree in trees), int)
        for number, tree in enumerate(trees):
            for trie in tree.tries.values():
                own = np.array(trie.paths[trie.cached :], int)
                paths[starts[trie] : starts[trie] + len(own)] = own * len(trees) + number
        _, distinct, copies = np.unique(paths, return_index=True, return_inverse=True)
        return cls(blocks, torch.from_numpy(distinct).to(device), torch.from_numpy(copies).to(device))

    def run(self, forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A block's forward pass on the distinct tokens."""
        kwargs["layout"] = _ForAll(self, kwargs["layout"])
        if rotary := kwargs.get("position_embeddings"):
            kwargs["position_embeddings"] = tuple(part[:, self.distinct] for part in rotary)
        return forward(hidden.index_select(1, self.distinct), *args, **kwargs).index_select(1, self.copies)


class _ForAll(NamedTuple):
    """Each trie still keeps its own keys and values."""

    deduplication: Deduplication
    layout: Layout

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (x.index_select(0, self.deduplication.copies) for x in (query, key, value))
        return self.layout.attend(layer, query, key, value, scale).index_select(
            0, self.deduplication.distinct
        )
