"""How far a vector lies from the nearest class's mean. With many classes, one Gaussian covers too much."""

from typing import NamedTuple, Self

import numpy as np

from lora_ens.confidence.novelty import scale_of

NOWHERE = 1000.0  # each coordinate of a class that has no rows


class Centroids(NamedTuple):
    """Each member's, in its own space."""

    centre: np.ndarray  # [width]
    scale: np.ndarray  # [width]
    means: np.ndarray  # [members, classes, width], standardised

    @classmethod
    def fit(cls, vectors: np.ndarray, truth: np.ndarray, kept: np.ndarray) -> Self:
        """`vectors` is [members, rows, width], and `kept` says which rows each member trained on."""
        centre, scale, means = vectors[0].mean(axis=0), scale_of(vectors[0]), []
        for own, rows in zip(vectors, kept):
            counts = truth[rows].sum(axis=0)[:, None]
            sums = truth[rows].T @ ((own[rows] - centre) / scale)
            means.append(np.where(counts, sums / counts.clip(min=1), NOWHERE))
        return cls(centre, scale, np.array(means, np.float16))

    def distances(self, vectors: np.ndarray) -> np.ndarray:
        """[members, rows, width] -> [members, rows]"""
        x, means = (vectors - self.centre) / self.scale, self.means.astype(np.float32)
        nearest = ((means**2).sum(axis=2)[:, None] - 2 * x @ means.mT).min(axis=2)
        return np.sqrt((nearest + (x**2).sum(axis=2)).clip(min=0))
