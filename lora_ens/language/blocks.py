"""Attention one tree at a time, for CPUs: no key or value is copied, and little is masked."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.language import joint
from lora_ens.language.tree import Lane, Tree


class Block:
    """The unread nodes of one tree, as a rectangle [lanes, width]."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree = tree
        lanes = list(tree.lanes.values())
        busy = [number for number, lane in enumerate(lanes) if lane.unread]
        self.span = slice(busy[0], busy[-1] + 1)  # the caches of the other lanes are left alone
        self.members = lanes[self.span]
        visible = torch.from_numpy(tree.visibility()[self.span]).to(device)
        self.lanes, self.width, self.length = visible.shape
        self.bias = torch.where(visible, 0.0, -torch.inf)[None]
        read = [lane.read for lane in self.members]
        self.rows = torch.arange(self.lanes, device=device)[:, None]
        # Padding lands past a lane's end, where nothing looks until a real node overwrites it.
        self.slots = torch.tensor(read, device=device)[:, None] + torch.arange(self.width, device=device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[lanes * width, heads, size] each -> the same for the output."""
        heads, size = key.shape[1:]
        group = query.shape[1] // heads  # query heads that share a key head count as further queries
        query = query.view(self.lanes, self.width, heads, group, size).permute(2, 0, 1, 3, 4).flatten(2, 3)
        key, value = (x.view(self.lanes, self.width, heads, size).permute(2, 0, 1, 3) for x in (key, value))
        key, value = self._remember(layer, key, value)
        bias = self.bias if group == 1 else self.bias.repeat_interleave(group, dim=2)
        query, bias = query.to(value.dtype), bias.to(value.dtype)
        if context := self.tree.context:
            output = joint.attend(query * scale, key, value, bias, *context.cache[layer])
        else:
            output = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)
        return (
            output.unflatten(2, (self.width, group)).permute(1, 2, 0, 3, 4).reshape(-1, heads * group, size)
        )

    def _remember(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new keys and values to the tree's cache; return all that it holds."""
        cache, key = self.tree.cache, key.to(value.dtype)
        if not self.tree.slots:  # a context, or a tree in training: read once and never extended
            cache[layer] = key.contiguous(), value.contiguous()
            return cache[layer]
        keys, values = (own[:, self.span] for own in cache[layer])
        keys[:, self.rows, self.slots] = key
        values[:, self.rows, self.slots] = value
        return keys[:, :, : self.length], values[:, :, : self.length]


class Blocks:
    """The layout of one pass. `starts` gives each lane's first unread node among the flat tokens."""

    def __init__(self, trees: Sequence[Tree], starts: Mapping[Lane, int], device: torch.device) -> None:
        self.blocks = [Block(tree, device) for tree in trees]
        self.sizes = [block.lanes * block.width for block in self.blocks]
        tokens: list[int] = []  # for each cell of the blocks in turn (token 0, for padding)
        cells = [0] * sum(tree.unread for tree in trees)
        for block in self.blocks:
            for lane in block.members:
                start, count = starts[lane], len(lane.unread)
                cells[start : start + count] = range(len(tokens), len(tokens) + count)
                tokens += [*range(start, start + count), *[0] * (block.width - count)]
        self.tokens, self.cells = torch.tensor(tokens, device=device), torch.tensor(cells, device=device)
        self.in_order = len(trees) == 1 and len(tokens) == len(cells)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.in_order:
            return self.blocks[0].attend(layer, query, key, value, scale)
        parts = (x.index_select(0, self.tokens).split(self.sizes) for x in (query, key, value))
        outputs = [block.attend(layer, q, k, v, scale) for block, q, k, v in zip(self.blocks, *parts)]
        return torch.cat(outputs).index_select(0, self.cells)
