"""The attention backend for GPUs: one call for all trees, as there a call costs more than its arithmetic.

A pass leaves its keys and values in a page, which never changes. Later passes gather what they need from
the pages. On a CPU that copying would cost more than the calls that it saves.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora_ens.engine.attention.chunked import ChunkedLayout, are_long
from lora_ens.engine.attention.interface import Backend, Layout, Starts, sdpa
from lora_ens.engine.batching import pack
from lora_ens.engine.tree import Tree

ROW_BITS = 32  # a node's address is its page's number, then its row in that page
MIN_GROUP_KEYS = 256
KEY_MULTIPLE = 16  # fused attention copies a mask of any other width
# Not cuDNN's, which builds a plan for each new shape, and nearly every pass has one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_page_numbers = count()


class PagedBackend(Backend):
    pass_tokens, training_tokens = 16384, 4096
    batch_tokens = batch_answers = 32768

    def layout(self, trees: Sequence[Tree], starts: Starts) -> Layout:
        return PagedLayout(trees, starts, self.device, self.softcap)


class PagedLayout:
    def __init__(
        self, trees: Sequence[Tree], starts: Starts, device: torch.device, softcap: float | None
    ) -> None:
        self.softcap = softcap
        number = next(_page_numbers)
        self.own: dict[int, Tensor] = {}  # by layer: [tokens, keys and values, heads, size]
        earlier = {n: page for tree in trees for n, page in (tree.context or tree).pages.items()}
        earlier |= {n: page for tree in trees for n, page in tree.pages.items()}
        numbers = sorted(earlier)
        self.earlier = [earlier[n] for n in numbers]
        self._numbers, self._offsets = numbers, np.cumsum([0, *(len(page[0]) for page in self.earlier)])
        for tree in trees:
            tree.pages[number] = self.own
        for trie, start in starts.items():
            first = number << ROW_BITS | start
            trie.addresses += range(first, first + len(trie.pending))
        self.long = ChunkedLayout(trees, starts, softcap) if are_long(trees) else None
        if not self.long:
            self._plan(trees, starts, number, device)

    def _sources(self, addresses: ArrayLike) -> NDArray[np.int64]:
        """Their rows in all pages joined."""
        pages, within = np.divmod(addresses, 1 << ROW_BITS)
        return self._offsets[np.searchsorted(self._numbers, pages)] + within

    def _plan(self, trees: Sequence[Tree], starts: Starts, number: int, device: torch.device) -> None:
        groups = []
        for tree in trees:
            shown = [pair for pair in zip(tree.tries.values(), tree.visibility()) if pair[0].pending]
            # Tries of a group share one copy of the context, but each pays for the others' keys.
            limit = max(MIN_GROUP_KEYS, 2 * tree.start)
            groups += [(tree, own) for own in pack(shown, lambda pair: len(pair[0].tokens), limit)]

        width = max(sum(len(trie.pending) for trie, _ in own) for _, own in groups)
        length = max(tree.start + sum(len(trie.tokens) for trie, _ in own) for tree, own in groups)
        length += -length % KEY_MULTIPLE
        addresses = np.full((len(groups), length), number << ROW_BITS)
        visible = np.zeros((len(groups), width, length), bool)
        cells = np.empty(sum(tree.pending for tree in trees), int)
        for group, (tree, own) in enumerate(groups):
            keys = list(tree.context.tries[0].addresses) if tree.context else []
            row = 0
            for trie, sees in own:
                rows, slots = len(trie.pending), len(trie.tokens)
                visible[group, row : row + rows, len(keys) : len(keys) + slots] = sees[:rows, :slots]
                cells[starts[trie] : starts[trie] + rows] = np.arange(rows) + group * width + row
                keys += trie.addresses
                row += rows
            addresses[group, : len(keys)] = keys
            visible[group, :, : tree.start] = visible[group, row:, 0] = True

        queries = np.zeros((len(groups), width), int)
        queries.flat[cells] = np.arange(len(cells))
        sources = self._sources(addresses)
        self.queries, self.sources, self.cells, mask = (
            torch.from_numpy(array).to(device) for array in (queries.ravel(), sources.ravel(), cells, visible)
        )
        self.bias = torch.where(mask, 0.0, -torch.inf)[:, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.own[layer] = torch.stack([key.to(value.dtype), value], dim=1)
        held = torch.cat([page[layer] for page in (*self.earlier, self.own)])

        def fetch(tree: Tree, addresses: list[int]) -> tuple[Tensor, ...]:
            sources = self._sources([*(tree.context.tries[0].addresses if tree.context else ()), *addresses])
            return held[torch.from_numpy(sources).to(held.device)].permute(1, 2, 0, 3).unbind()

        if self.long:
            with sdpa_kernel(KERNELS):
                return self.long.attend(query.to(value.dtype), fetch, scale)
        held, groups = held.index_select(0, self.sources), len(self.bias)
        if query.shape[1] > key.shape[1]:
            held = held.repeat_interleave(query.shape[1] // key.shape[1], dim=2)
        key, value = held.unflatten(0, (groups, -1)).permute(2, 0, 3, 1, 4)
        query = query.to(value.dtype).index_select(0, self.queries).unflatten(0, (groups, -1)).transpose(1, 2)
        self.bias = self.bias.to(value.dtype)
        with sdpa_kernel(KERNELS):
            output = sdpa(query, key, value, self.bias, scale, self.softcap)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)
