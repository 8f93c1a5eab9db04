"""How far a vector lies from the nearest cluster of a class. One Gaussian would cover too much."""

from typing import NamedTuple, Self

import numpy as np
from sklearn.cluster import KMeans

from lora_ens.confidence.novelty import scale_of

ROWS_A_CLUSTER, MAX_CLUSTERS, MAX_CLUSTERED = 10, 8, 1000  # of one class
MIN_ROWS = 3  # a smaller cluster would give away its rows' vectors
ROWS_FOR_AXIS = 4  # and so would the axis of a smaller one than this
NOWHERE = 1000.0  # each coordinate of the padding


def _clusters(x: np.ndarray) -> list[np.ndarray]:
    """A broad class, such as a team's tickets, has several topics, and its mean lies far from them all."""
    x = np.unique(x[:: len(x) // MAX_CLUSTERED + 1], axis=0)
    if (count := min(MAX_CLUSTERS, len(x) // ROWS_A_CLUSTER)) < 2:
        return [x] if len(x) else []
    labels = KMeans(count, random_state=0).fit_predict(x)
    return [x[labels == own] for own in np.flatnonzero(np.bincount(labels) >= MIN_ROWS)]


def _principal_axis(x: np.ndarray) -> np.ndarray:
    return np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[2][0] * (len(x) >= ROWS_FOR_AXIS)


class Centroids(NamedTuple):
    """Each member's, in its own space."""

    centre: np.ndarray  # [width]
    scale: np.ndarray  # [width]
    means: np.ndarray  # [members, clusters, width], standardised
    axes: np.ndarray | None = None  # the same: where each cluster varies most, which adds no distance

    @classmethod
    def fit(cls, vectors: np.ndarray, truth: np.ndarray, kept: np.ndarray) -> Self:
        """`vectors` is [members, rows, width], and `kept` says which rows each member trained on."""
        centre, scale = vectors[0].mean(axis=0), scale_of(vectors[0])
        classes = [*truth.T, ~truth.any(axis=1)]
        found = [
            [
                (cluster.mean(axis=0), _principal_axis(cluster))
                for among in classes
                for cluster in _clusters((own[rows & among] - centre) / scale)
            ]
            for own, rows in zip(vectors, kept)
        ]
        means = np.full((len(found), max(map(len, found)), len(centre)), NOWHERE, np.float16)
        axes = np.zeros_like(means)
        for member, clusters in enumerate(found):
            for place, own in enumerate(clusters):
                means[member, place], axes[member, place] = own
        return cls(centre, scale, means, axes)

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        """[members, rows, width] -> [members, rows]"""
        x, means = (vectors - self.centre) / self.scale, self.means.astype(np.float32)
        squares = (means**2).sum(axis=2)[:, None] - 2 * x @ means.mT
        if self.axes is not None:
            axes = self.axes.astype(np.float32)
            squares -= (x @ axes.mT - (means * axes).sum(axis=2)[:, None]) ** 2
        return np.sqrt((squares.min(axis=2) + (x**2).sum(axis=2)).clip(min=0))
