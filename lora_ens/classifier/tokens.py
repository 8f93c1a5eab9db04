"""Token states below the adapters, for the probe and the subspaces. No training row has shaped them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_ens.engine.encoding.corpus import CachedCorpus, Corpus


class Tokens(NamedTuple):
    """Of one text."""

    ids: np.ndarray
    columns: np.ndarray  # that each is of
    states: Tensor


def _tokens(corpus: Corpus, row: int, states: Tensor) -> Tokens:
    text, windowing = corpus.texts[row], corpus.encoder.windowing
    counted = np.concatenate([np.arange(len(own)) >= windowing.uncounted for own in text])
    columns = np.array(windowing.columns(text))
    return Tokens(np.concatenate(text)[counted], columns[counted], states.cpu()[torch.from_numpy(counted)])


class CachedTokens(Sequence[Tokens]):
    """Read from the corpus's file when asked for, as all of them can outgrow memory."""

    def __init__(self, corpus: CachedCorpus) -> None:
        self.corpus = corpus

    def __len__(self) -> int:
        return len(self.corpus.texts)

    def __getitem__(self, row: Any) -> Any:
        return _tokens(self.corpus, row, *self.corpus.lower([row]))


class WatchedCorpus(Corpus):
    """Shows `watcher` the input of `block` as it passes, so that the backbone reads a text once."""

    def __init__(
        self, block: int, watcher: Callable[[Sequence[int], list[Tokens]], None], *args: Any
    ) -> None:
        super().__init__(*args)
        self.block, self.watcher = block, watcher

    def lower(self, rows: Sequence[int]) -> Sequence[Tensor]:
        frozen, states = self.inputs(rows, [self.block, self.first_block])
        self.watcher(rows, [_tokens(self, row, own) for row, own in zip(rows, frozen)])
        return states
