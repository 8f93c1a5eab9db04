"""The trained members together: from texts to logits and distances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lora_ens.classifier.lexicon import Lexicon
from lora_ens.classifier.texts import Cells
from lora_ens.confidence.centroids import Centroids
from lora_ens.data.progress import progress
from lora_ens.engine.encoding.corpus import Corpus
from lora_ens.engine.encoding.encoder import Encoder
from lora_ens.engine.member import Member
from lora_ens.engine.stack import Stack
from lora_ens.training.heads import outputs_of

ROWS_AT_ONCE = 1024


class Scores(NamedTuple):
    """One for each row."""

    logits: np.ndarray  # [rows, classes]: the members' mean, plus the lexicon's
    distances: np.ndarray

    def only(self, rows: Any) -> "Scores":
        return Scores(self.logits[rows], self.distances[rows])


class Reading(NamedTuple):
    scores: Scores
    by_member: np.ndarray  # [members, rows, classes]
    with_lexicon: np.ndarray  # the same, each plus the lexicon's logits
    vectors: np.ndarray  # [rows, width]


@dataclass(frozen=True, eq=False)
class Committee:
    encoder: Encoder
    members: list[Member]
    first_block: int  # below it, the members' adapters are the same
    centroids: Centroids
    lexicon: Lexicon | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Committee, (self.encoder, self.members, self.first_block, self.centroids, self.lexicon)

    @cached_property
    def _stacked(self) -> tuple[Stack, Stack, np.ndarray]:
        heads = [np.vstack([own.head["weight"].T, own.head["bias"]]) for own in self.members]
        return Stack(self.encoder, self.members), Stack(self.encoder, self.members[:1]), np.stack(heads)

    def readings(self, texts: Sequence[Cells]) -> Iterator[Reading]:
        """Of so many rows at a time."""
        stack, shared, heads = self._stacked
        corpus = Corpus(self.encoder, self.encoder.windowing(texts), self.first_block, shared)
        with progress("Row", len(texts)) as advance:
            for start in range(0, len(texts) or 1, ROWS_AT_ONCE):
                vectors = corpus.vectors(stack, range(len(texts))[start : start + ROWS_AT_ONCE])
                logits, distances = outputs_of(vectors, heads), self.centroids.distances(vectors)
                advance(vectors.shape[1])
                added = self.lexicon(texts[start : start + ROWS_AT_ONCE]) if self.lexicon else 0
                scores = Scores(logits.mean(axis=0) + added, distances.mean(axis=0))
                yield Reading(scores, logits, logits + added, vectors.mean(axis=0))

    def scores(self, texts: Sequence[Cells]) -> Scores:
        return Scores(*map(np.concatenate, zip(*(own.scores for own in self.readings(texts)))))
