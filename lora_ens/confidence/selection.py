"""The rows most worth labelling: the most doubtful, without near-duplicates."""

from collections.abc import Callable, Sequence

import numpy as np

from lora_ens.confidence import Array
from lora_ens.settings import require_number

SAME_TEXT = 0.9  # cosine of character n-grams
SAME_NUMBERS = 0.1  # root mean square gap, in standard deviations
MAX_CLUSTERED = 20_000  # rows

Near = Callable[[int, list[int]], np.ndarray]  # whether a row is near each of some others


def near_texts(texts: Sequence[str]) -> Near:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectors = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), alternate_sign=False).transform(
        [text.strip() or "\0" for text in texts]
    )
    return lambda row, others: (vectors[others] @ vectors[row].T).toarray()[:, 0] >= SAME_TEXT


def near_numbers(standardised: Array) -> Near:
    return lambda row, others: (
        ((standardised[others] - standardised[row]) ** 2).mean(axis=1) <= SAME_NUMBERS**2
    )


def representatives(points: Array, weights: Array, k: int) -> np.ndarray:
    """The rows nearest to the centres of a weighted k-means: spread out, and denser where weights are."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances_argmin

    rows = np.random.default_rng(0).permutation(len(points))[:MAX_CLUSTERED]
    clusters = KMeans(min(k, len(np.unique(points[rows], axis=0))), random_state=0)
    centres = clusters.fit(points[rows], sample_weight=weights[rows] + 1e-12).cluster_centers_
    return rows[pairwise_distances_argmin(centres, points[rows])]


def pick(doubt: Array, k: int, views: Sequence[Near]) -> list[int]:
    """Up to k rows, most doubtful first. One that every view finds near an earlier pick is skipped."""
    require_number("k", k, 1, whole=True)
    picked: list[int] = []
    for row in np.argsort(-doubt, kind="stable").tolist():
        if not (picked and np.all([near(row, picked) for near in views], axis=0).any()):
            picked.append(row)
        if len(picked) == k:
            break
    return picked
