"""Rows of text columns as TF-IDF vectors of hashed n-grams."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction import FeatureHasher

BUCKETS = 2**24
STEM = 4  # letters
MIN_GROUPS = 2  # that hold an n-gram. One of a single text teaches little, and would give that text away.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff"  # Thai, Japanese and Chinese
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")

Rows = Sequence[Sequence[str]]


def ngrams(cells: Sequence[str]) -> Iterator[str]:
    """Each column's words, stems and pairs of words.

    A later column is read again with a blank for each word that it repeats from an earlier one. How an answer
    echoes its question carries over to other questions, as their words do not.
    """
    earlier: set[str] = set()
    for column, cell in enumerate(cells):
        words = _WORD.findall(cell.casefold())
        yield from (f"{column} {word[:STEM]}-" for word in words if len(word) >= STEM)
        readings = [words, ["" if word in earlier else word for word in words]] if earlier else [words]
        for number, own in enumerate(readings):
            yield from (f"{column}.{number} {word}" for word in own)
            yield from (f"{column}.{number} {a} {b}" for a, b in pairwise(["<s>", *own, "</s>"]))
        earlier.update(words)


def _counts(rows: Rows) -> csr_array:
    hasher = FeatureHasher(BUCKETS, input_type="string", dtype=np.float32, alternate_sign=False)
    return csr_array(hasher.transform(map(ngrams, rows)) if len(rows) else (0, BUCKETS), dtype=np.float32)


class Vocabulary(NamedTuple):
    buckets: np.ndarray  # sorted
    idf: np.ndarray  # of each, then of any other

    @classmethod
    def fit(cls, rows: Rows, groups: np.ndarray, most: int) -> Self:
        """Of up to `most` n-grams: those that the most groups hold."""
        holders, buckets = _counts(rows).tocoo().coords
        held = np.unique(groups[holders].astype(np.int64) * BUCKETS + buckets) % BUCKETS
        buckets, counts = np.unique(held, return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(most, (counts >= MIN_GROUPS).sum())])
        idf = 1 + np.log((1 + len(np.unique(groups))) / (1 + np.append(counts[kept], 1)))
        return cls(buckets[kept].astype(np.int32), idf.astype(np.float32))

    def __call__(self, rows: Rows) -> csr_array:
        """[rows, n-grams]. Unknown ones count towards a row's length, so a few known ones weigh little."""
        counts, size = _counts(rows).tocoo(), len(self.buckets)
        holders, buckets = counts.coords
        places = self.buckets.searchsorted(buckets)
        places[np.pad(self.buckets, (0, 1), constant_values=-1)[places] != buckets] = size
        values = (1 + np.log(counts.data)) * self.idf[places]
        values /= np.sqrt(np.bincount(holders, values**2))[holders]
        return csr_array((values, (holders, places)), (len(rows), size + 1))[:, :size]
