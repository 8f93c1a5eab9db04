"""How far a vector lies from the nearest cluster of a class. One Gaussian would cover too much."""

from typing import NamedTuple, Self

import numpy as np
from sklearn.cluster import KMeans

from lora_ens.confidence.novelty import scale_of

ROWS_A_CLUSTER, MAX_CLUSTERS, MAX_CLUSTERED = 10, 8, 1000  # of one class
MIN_ROWS = 3  # a smaller cluster would give away its rows' vectors
NOWHERE = 1000.0  # each coordinate of the padding


def _means(x: np.ndarray) -> list[np.ndarray]:
    """A broad class, such as a team's tickets, has several topics, and its mean lies far from them all."""
    x = np.unique(x[:: len(x) // MAX_CLUSTERED + 1], axis=0)
    if (count := min(MAX_CLUSTERS, len(x) // ROWS_A_CLUSTER)) < 2:
        return [x.mean(axis=0)] if len(x) else []
    clusters = KMeans(count, random_state=0).fit(x)
    return list(clusters.cluster_centers_[np.bincount(clusters.labels_, minlength=count) >= MIN_ROWS])


class Centroids(NamedTuple):
    """Each member's, in its own space."""

    centre: np.ndarray  # [width]
    scale: np.ndarray  # [width]
    means: np.ndarray  # [members, clusters, width], standardised

    @classmethod
    def fit(cls, vectors: np.ndarray, truth: np.ndarray, kept: np.ndarray) -> Self:
        """`vectors` is [members, rows, width], and `kept` says which rows each member trained on."""
        centre, scale = vectors[0].mean(axis=0), scale_of(vectors[0])
        classes = [*truth.T, ~truth.any(axis=1)]
        found = [
            [mean for among in classes for mean in _means((own[rows & among] - centre) / scale)]
            for own, rows in zip(vectors, kept)
        ]
        means = np.full((len(found), max(map(len, found)), len(centre)), NOWHERE, np.float16)
        for padded, own in zip(means, found):
            padded[: len(own)] = own
        return cls(centre, scale, means)

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        """[members, rows, width] -> [members, rows]"""
        x, means = (vectors - self.centre) / self.scale, self.means.astype(np.float32)
        nearest = ((means**2).sum(axis=2)[:, None] - 2 * x @ means.mT).min(axis=2)
        return np.sqrt((nearest + (x**2).sum(axis=2)).clip(min=0))
