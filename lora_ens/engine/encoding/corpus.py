"""Texts on their way through an encoder, in passes of about equal length."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from lora_ens.data.progress import progress
from lora_ens.data.tokenization.windowing import Text, size_of
from lora_ens.engine.batching import pack
from lora_ens.engine.encoding.encoder import Encoder, Padded
from lora_ens.engine.stack import Stack

PASS_COST = 48  # on a CPU, starting a pass takes about as long as reading so many tokens

Pass = tuple[slice, list[int], Tensor]  # some members, some rows, and their vectors [members, rows, width]


class Corpus:
    """The blocks below `first_block` read each text once for all members, under `shared`'s one adapter."""

    def __init__(
        self, encoder: Encoder, texts: Sequence[Text], first_block: int, shared: Stack | None = None
    ) -> None:
        self.encoder, self.texts, self.first_block = encoder, texts, first_block
        self.shared = shared.factors if shared else {}
        self.sizes = list(map(size_of, texts))

    def passes(self, stack: Stack | None, rows: Iterable[int]) -> Iterator[Pass]:
        """Without a stack, one member that is the bare backbone."""
        encoder, factors, count = (
            self.encoder,
            stack.factors if stack else {},
            len(stack.members) if stack else 1,
        )
        for group in self._packed(rows, encoder.pass_tokens):
            lower = dict(zip(group, self.lower(group)))
            for own in self._packed(group, encoder.pass_tokens // count, count):
                batch, states = self._padded(own), torch.cat([lower[row] for row in own])
                step = max(1, 2 * encoder.pass_tokens // batch.mask.numel())
                for first in range(0, count, step):
                    present = [int(first <= member < first + step) for member in range(count)]
                    vectors = encoder.vectors(batch, states, self.first_block, factors, present)
                    yield slice(first, first + step), own, vectors

    @torch.no_grad()
    def vectors(self, stack: Stack | None, rows: Sequence[int]) -> np.ndarray:
        """[members, rows, width]"""
        distinct, places = np.unique(rows, return_inverse=True)
        found = np.empty((len(stack.members) if stack else 1, len(distinct), self.encoder.width), np.float32)
        for members, own, vectors in self.passes(stack, distinct.tolist()):
            found[members, distinct.searchsorted(own)] = vectors.cpu().numpy()
        return found[:, places]

    def _packed(self, rows: Iterable[int], tokens: int, copies: int = 1) -> Iterator[list[int]]:
        for run in pack(sorted(rows, key=self.sizes.__getitem__), self.sizes.__getitem__, tokens):
            yield from self._less_padded(run, copies) if self.encoder.device.type == "cpu" else [run]

    def _less_padded(self, rows: list[int], copies: int) -> Iterator[list[int]]:
        """Cut a run of ever longer texts wherever the padding that this saves outweighs another pass."""
        widths = np.maximum.accumulate([len(self.texts[row][0]) for row in rows])
        saved = np.cumsum([len(self.texts[row]) for row in rows]) * (widths[-1] - widths) * copies
        if saved.max() <= PASS_COST:
            yield rows
            return
        cut = saved.argmax() + 1
        yield from self._less_padded(rows[:cut], copies)
        yield from self._less_padded(rows[cut:], copies)

    def _padded(self, rows: Sequence[int]) -> Padded:
        return Padded([self.texts[row] for row in rows], self.encoder.device)

    def inputs(self, rows: Sequence[int], blocks: Sequence[int]) -> list[Sequence[Tensor]]:
        """For each of those blocks, each row's states."""
        sizes = [self.sizes[row] for row in rows]
        return [own.split(sizes) for own in self.encoder.lower(self._padded(rows), blocks, self.shared)]

    def lower(self, rows: Sequence[int]) -> Sequence[Tensor]:
        return self.inputs(rows, [self.first_block])[0]


class CachedCorpus(Corpus):
    """For texts that are read many times. Their shared states go to a file, as they can outgrow memory."""

    @cached_property
    def _cache(self) -> list[np.ndarray]:
        with TemporaryFile() as file:
            states = np.memmap(file, np.float32, "w+", shape=(sum(self.sizes), self.encoder.width))
        by_row = np.split(np.asarray(states), np.cumsum(self.sizes)[:-1])
        with progress("Reading text", len(by_row)) as advance:
            for rows in self._packed(range(len(by_row)), self.encoder.pass_tokens):
                for row, own in zip(rows, super().lower(rows)):
                    by_row[row][:] = own.cpu().numpy()
                advance(len(rows))
        return by_row

    def lower(self, rows: Sequence[int]) -> Sequence[Tensor]:
        return [torch.from_numpy(self._cache[row]).to(self.encoder.device) for row in rows]
