"""The attention backend for GPUs: one call for all trees, as there a call costs more than its arithmetic.

Each key and value is written once, to its slot in the KV cache, and a pass gathers those that it needs.
On a CPU that gathering would cost more than the calls that it saves.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, count, islice
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lora_ens.data import grouped
from lora_ens.engine.attention.chunked import ChunkedLayout, are_long
from lora_ens.engine.attention.interface import Backend, Layout, Starts, sdpa
from lora_ens.engine.attention.kv_cache import KVCache, Shape, slots_of
from lora_ens.engine.batching import pack
from lora_ens.engine.tree import Tree

MIN_GROUP_KEYS = 256
KEY_MULTIPLE = 16  # fused attention copies a mask of any other width
# Not cuDNN's, which builds a plan for each new shape, and nearly every pass has one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PagedBackend(Backend):
    pass_tokens, training_tokens = 16384, 4096
    batch_tokens = batch_answers = 32768

    def layout(self, trees: Sequence[Tree], starts: Starts) -> Layout:
        return PagedLayout(trees, starts, self.device, self.softcap)

    def cache(self, shape: Shape, limit: int, dtype: torch.dtype) -> KVCache:
        return PagedCache(shape, limit, self.device, dtype)


def _by_page(contexts: Iterable[Tree | None]) -> list[list[Tree]]:
    return grouped(dict.fromkeys(filter(None, contexts)), lambda own: id(own.tries[0].page))


def _rows(contexts: Sequence[Tree], device: torch.device) -> Tensor:
    """Of their tokens, in the page that they share."""
    return torch.tensor([row for own in contexts for row in own.tries[0].addresses], device=device)


class PagedCache(KVCache):
    """It holds the trees' contexts too, so that one gather serves. Each is copied in once."""

    _contexts: Mapping[Tree, list[int]] = MappingProxyType({})

    def place(self, trees: Collection[Tree]) -> None:
        needed = dict.fromkeys(tree.context for tree in trees if tree.context)
        slots = {own: self._contexts[own] for own in needed if own in self._contexts}
        new = [own for own in needed if own not in slots]
        free = self._place(trees, [*chain(*slots.values())], sum(own.held for own in new))
        for together in _by_page(new):
            slots |= {own: list(islice(free, own.held)) for own in together}
            rows = _rows(together, self.device)
            targets = rows.new_tensor([slot for own in together for slot in slots[own]])
            page = together[0].tries[0].page
            for layer, held in zip(self.layers, self._block):
                held.index_copy_(1, targets, page[layer].index_select(1, rows).to(self.dtype))
        for tree in trees:
            tree.context_slots = slots[tree.context] if tree.context else []
        self._contexts = slots


class PagedLayout:
    def __init__(
        self, trees: Sequence[Tree], starts: Starts, device: torch.device, softcap: float | None
    ) -> None:
        self.softcap, self.kv_cache = softcap, trees[0].kv_cache
        slots = slots_of(trees, starts)
        self.slots = torch.from_numpy(slots).to(device)
        self.page: dict[int, Tensor] | None = {} if trees[0].is_context else None
        if self.page is not None:
            for tree in trees:
                tree.tries[0].page = self.page
        self.contexts: list[tuple[dict[int, Tensor], Tensor]] = []
        if self.kv_cache is None:  # the contexts' keys then follow the pass's own
            pages, free = _by_page(tree.context for tree in trees), count(len(slots))
            self.contexts = [(own[0].tries[0].page, _rows(own, device)) for own in pages]
            places = {own: list(islice(free, own.held)) for own in chain(*pages)}
            for tree in trees:
                tree.context_slots = places[tree.context] if tree.context else []
        self.long = ChunkedLayout(trees, starts, softcap) if are_long(trees) else None
        if not self.long:
            self._plan(trees, starts, slots[0], device)

    def _plan(self, trees: Sequence[Tree], starts: Starts, padding: int, device: torch.device) -> None:
        """`padding` is a slot that holds numbers, as a masked NaN would still spread."""
        groups = []
        for tree in trees:
            shown = [pair for pair in zip(tree.tries.values(), tree.visibility()) if pair[0].pending]
            # Tries of a group share one copy of the context, but each pays for the others' keys.
            limit = max(MIN_GROUP_KEYS, 2 * tree.start)
            groups += [(tree, own) for own in pack(shown, lambda pair: len(pair[0].tokens), limit)]

        width = max(sum(len(trie.pending) for trie, _ in own) for _, own in groups)
        length = max(tree.start + sum(len(trie.tokens) for trie, _ in own) for tree, own in groups)
        length += -length % KEY_MULTIPLE
        addresses = np.full((len(groups), length), padding)
        visible = np.zeros((len(groups), width, length), bool)
        cells = np.empty(sum(tree.pending for tree in trees), int)
        for group, (tree, own) in enumerate(groups):
            keys = list(tree.context_slots)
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
        self.queries, self.sources, self.cells, mask = (
            torch.from_numpy(array).to(device)
            for array in (queries.ravel(), addresses.ravel(), cells, visible)
        )
        self.bias = torch.where(mask, 0.0, -torch.inf)[:, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        held = torch.stack([key.to(value.dtype), value])
        if self.page is not None:
            self.page[layer] = held
        if self.kv_cache is not None:
            cache = self.kv_cache[layer]
            held = cache.index_copy_(1, self.slots, held.to(cache.dtype))
        elif self.contexts:
            held = torch.cat(
                [held, *(page[layer][:, rows].to(held.dtype) for page, rows in self.contexts)], 1
            )

        def fetch(tree: Tree, addresses: list[int]) -> tuple[Tensor, ...]:
            return held[:, self.slots.new_tensor(tree.context_slots + addresses)].transpose(1, 2).unbind()

        if self.long:
            with sdpa_kernel(KERNELS):
                return self.long.attend(query.to(held.dtype), fetch, scale)
        held, groups = held.index_select(1, self.sources), len(self.bias)
        if query.shape[1] > key.shape[1]:
            held = held.repeat_interleave(query.shape[1] // key.shape[1], dim=2)
        key, value = held.unflatten(1, (groups, -1)).transpose(2, 3)
        query = query.to(value.dtype).index_select(0, self.queries).unflatten(0, (groups, -1)).transpose(1, 2)
        self.bias = self.bias.to(value.dtype)
        with sdpa_kernel(KERNELS):
            output = sdpa(query, key, value, self.bias, scale, self.softcap)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)
