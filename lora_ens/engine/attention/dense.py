"""Attention in dense blocks, one for each tree. It is the faster where many queries see the same keys."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.engine.attention.interface import Starts, sdpa
from lora_ens.engine.tree import Tree


class DenseLayout:
    def __init__(self, trees: Sequence[Tree], starts: Starts, softcap: float | None = None) -> None:
        self.trees, self.softcap, self.biases = trees, softcap, []
        queries, keys, real = [], [], []
        for tree in trees:
            own = tree.pending_nodes(starts)
            bias = torch.where(torch.from_numpy(own.visible), 0.0, -torch.inf)
            self.biases.append(F.pad(bias, (tree.start, 0))[:, None])
            queries.append(own.places.ravel())
            keys.append(own.addresses.ravel())
            real.append(own.real.ravel())
        self.query_counts, self.key_counts = list(map(len, queries)), list(map(len, keys))
        self.queries, self.keys = (torch.from_numpy(np.concatenate(own)) for own in (queries, keys))
        cells = torch.from_numpy(np.concatenate(real).nonzero()[0])
        self.cells = cells[self.queries[cells].argsort()]  # where each token is among the queries

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Keys and values are [slots, heads, size]."""
        queries = query.index_select(0, self.queries).split(self.query_counts)
        keys, values = (x.index_select(0, self.keys).split(self.key_counts) for x in (key, value))
        outputs = []
        for tree, bias, *own in zip(self.trees, self.biases, queries, keys, values):
            q, k, v = (x.unflatten(0, (len(bias), -1)).transpose(1, 2) for x in own)
            if tree.context:
                pairs = zip(tree.context.cache[layer], (k, v))
                k, v = (torch.cat([old[:, :-1].expand(len(bias), -1, -1, -1), x], 2) for old, x in pairs)
            outputs.append(sdpa(q, k, v, bias, scale, self.softcap).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.cells)
