"""The trained members together: from texts to logits and distances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lora_ens.classifier.lexicon import Lexicon
from lora_ens.classifier.probe import Probe
from lora_ens.classifier.subspaces import Subspaces
from lora_ens.classifier.texts import Cells
from lora_ens.classifier.tokens import Tokens, WatchedCorpus
from lora_ens.confidence.centroids import Centroids
from lora_ens.data.progress import progress
from lora_ens.data.tokenization.windowing import Text
from lora_ens.engine.encoding.encoder import Encoder
from lora_ens.engine.frozen import block_of
from lora_ens.engine.member import Member
from lora_ens.engine.stack import Stack
from lora_ens.training.heads import outputs_of

ROWS_AT_ONCE = 1024


class Scores(NamedTuple):
    """One for each row."""

    logits: np.ndarray  # [rows, classes]: the members' mean, plus what the other models add
    distances: np.ndarray

    def only(self, rows: Any) -> "Scores":
        return Scores(self.logits[rows], self.distances[rows])


class Reading(NamedTuple):
    scores: Scores
    by_member: np.ndarray  # [members, rows, classes]
    blended: np.ndarray  # the same, each plus what the other models add
    vectors: np.ndarray  # [rows, width]


@dataclass(frozen=True, eq=False)
class Committee:
    encoder: Encoder
    members: list[Member]
    first_block: int  # below it, the members' adapters are the same
    centroids: Centroids
    lexicon: Lexicon | None
    probe: Probe | None
    subspaces: Subspaces | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Committee, tuple(getattr(self, own.name) for own in fields(self))

    @cached_property
    def _stacked(self) -> tuple[Stack, Stack, np.ndarray]:
        heads = [np.vstack([own.head["weight"].T, own.head["bias"]]) for own in self.members]
        return Stack(self.encoder, self.members), Stack(self.encoder, self.members[:1]), np.stack(heads)

    @cached_property
    def _lowest_adapted(self) -> int:
        return min(map(block_of, self.members[0].weights))

    def readings(self, texts: Sequence[Cells]) -> Iterator[Reading]:
        """Of so many rows at a time."""
        with progress("Row", len(texts)) as advance:
            windows = self.encoder.windowing(texts)
            for start in range(0, len(texts) or 1, ROWS_AT_ONCE):
                rows = slice(start, start + ROWS_AT_ONCE)
                yield self._reading(texts[rows], windows[rows])
                advance(len(texts[rows]))

    def _reading(self, texts: Sequence[Cells], windows: Sequence[Text]) -> Reading:
        stack, shared, heads = self._stacked
        added = np.zeros((len(texts), heads.shape[2]), np.float32)
        unmatched = np.zeros(len(texts), np.float32)

        def watch(rows: Sequence[int], tokens: list[Tokens]) -> None:
            if self.subspaces:
                added[rows], unmatched[rows] = self.subspaces(tokens)
            if self.probe:
                added[rows] += self.probe(tokens)

        corpus = WatchedCorpus(self._lowest_adapted, watch, self.encoder, windows, self.first_block, shared)
        vectors = corpus.vectors(stack, range(len(texts)))
        if self.lexicon:
            added += self.lexicon(texts)
        logits, distances = outputs_of(vectors, heads), self.centroids.distances(vectors)
        scores = Scores(logits.mean(axis=0) + added, distances.mean(axis=0) + unmatched)
        return Reading(scores, logits, logits + added, vectors.mean(axis=0))

    def scores(self, texts: Sequence[Cells]) -> Scores:
        return Scores(*map(np.concatenate, zip(*(own.scores for own in self.readings(texts)))))
