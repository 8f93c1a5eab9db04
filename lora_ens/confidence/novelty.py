"""How far an input lies from the training data: the Mahalanobis distance of its vector (Lee et al. 2018)."""

import base64
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save
from scipy.special import stdtrit

from lora_ens.confidence import Array

RANK = 128  # principal axes with a variance of their own; the other directions share one
UNFAMILIAR_SHARE = 0.005  # of familiar inputs
# Few inputs show little of the tail, so the limit is at least a normal distribution's for this share.
NORMAL_TAIL = 0.003
QUANTILES = 201
FADE_FROM = 0.9  # the quantile past which confidence falls, to a half at the limit


class Vectors(NamedTuple):
    values: NDArray[Any]  # [inputs, dimensions]
    sizes: NDArray[Any]  # how many states each is the mean of; a mean of few lies farther out

    def only(self, rows: Any) -> "Vectors":
        return Vectors(self.values[rows], self.sizes[rows])


def scale_of(values: NDArray[Any]) -> NDArray[Any]:
    """Of each dimension. Dividing by it evens out the few that dwarf the others, and blows up none."""
    spread = values.std(axis=0)
    return np.hypot(spread, spread.mean() + 1e-6)


def _statistics(values: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Probabilistic PCA, with Ledoit-Wolf shrinkage. Its rank is too low to hold any input's own vector."""
    from sklearn.covariance import ledoit_wolf_shrinkage

    mean, scale = values.mean(axis=0), scale_of(values)
    centred = (values - mean) / scale
    _, singular, axes = np.linalg.svd(centred, full_matrices=False)
    (count, size), variances = centred.shape, singular**2 / len(centred)
    rank, shrinkage = min(RANK, count // 4, size - 1), max(0.01, ledoit_wolf_shrinkage(centred))
    own = np.append(variances[:rank], variances[rank:].sum() / (size - rank))
    shrunk = (1 - shrinkage) * own + shrinkage * variances.sum() / size + 1e-12
    return {
        "mean": mean,
        "scale": scale,
        "axes": axes[:rank].astype(np.float16, order="C"),
        "variances": shrunk,
    }


def _log_distances(values: NDArray[Any], fitted: dict[str, NDArray[Any]]) -> Array:
    centred, axes = (values - fitted["mean"]) / fitted["scale"], fitted["axes"].astype(np.float32)
    along = centred @ axes.T
    squares = np.column_stack([along**2, ((centred - along @ axes) ** 2).sum(axis=1)])
    return np.log1p(squares @ (1 / fitted["variances"].astype(float)))


@dataclass(frozen=True)
class Gaussian:
    """Its distances are in standard deviations of those of held-out training inputs of the same size."""

    statistics: str = field(repr=False)  # safetensors, in base64
    sizes: list[float]  # the least and the most
    expected: list[float]  # the usual log distance at those
    spread: float

    @classmethod
    def fit(cls, vectors: Vectors, folds: NDArray[np.int64]) -> tuple[Self, Array]:
        """With each input's distance under a fit that left out its fold."""
        held_out, sizes = np.empty(len(folds)), np.log(vectors.sizes)
        for own in (folds == fold for fold in np.unique(folds)):
            held_out[own] = _log_distances(vectors.values[own], _statistics(vectors.values[~own]))
        slope = min(0, np.cov(sizes, held_out)[0, 1] / (sizes.var() + 0.01))
        usual = held_out.mean() + slope * (sizes - sizes.mean())
        spread, ends = float(np.std(held_out - usual)) + 0.01, [sizes.argmin(), sizes.argmax()]
        packed = base64.b64encode(save(_statistics(vectors.values))).decode()
        return cls(packed, sizes[ends].tolist(), usual[ends].tolist(), spread), (held_out - usual) / spread

    @cached_property
    def _unpacked(self) -> dict[str, NDArray[Any]]:
        return load(base64.b64decode(self.statistics))

    def distances(self, vectors: Vectors) -> Array:
        usual = np.interp(np.log(vectors.sizes), self.sizes, self.expected)
        return (_log_distances(vectors.values, self._unpacked) - usual) / self.spread


class Familiarity(NamedTuple):
    novelty: float  # the share of the reference inputs that lay nearer
    unfamiliar: bool
    weight: float  # what confidence is multiplied by


@dataclass(frozen=True)
class Novelty:
    gaussians: list[Gaussian]  # one for each set of training data; the nearest counts
    least_limit: float  # that of held-out training inputs
    reference: list[float] = field(repr=False)  # quantiles of the calibration inputs' distances, or of those
    share: float = UNFAMILIAR_SHARE

    @classmethod
    def fit(cls, vectors: Vectors, folds: NDArray[np.int64], earlier: "Novelty | None" = None) -> "Novelty":
        gaussian, distances = Gaussian.fit(vectors, folds)
        normal = _normal_limit(len(folds), NORMAL_TAIL)
        least = max(normal, _limit(distances, UNFAMILIAR_SHARE), earlier.least_limit if earlier else 0)
        return cls([*(earlier.gaussians if earlier else ()), gaussian], least, []).calibrated(distances)

    @classmethod
    def of_distances(cls, distances: Array, share: float) -> "Novelty":
        """For held-out distances that were measured otherwise, in units of their standard deviation."""
        least = float(distances.mean()) + _normal_limit(len(distances), share)
        return cls([], least, [], share).calibrated(distances)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Novelty":
        nested: dict[str, Any] = {"gaussians": [Gaussian(**own) for own in saved["gaussians"]]}
        return cls(**saved | nested)

    def calibrated(self, distances: Any) -> "Novelty":
        return replace(self, reference=np.quantile(distances, np.linspace(0, 1, QUANTILES)).tolist())

    def distances(self, vectors: Vectors) -> Array:
        return np.min([own.distances(vectors) for own in self.gaussians], axis=0)

    @cached_property
    def _range(self) -> tuple[float, float]:
        limit = max(self.least_limit, _limit(self.reference, self.share))
        return min(float(np.quantile(self.reference, FADE_FROM)), limit - 0.1), limit

    @property
    def limit(self) -> float:
        """The distance past which an input is unfamiliar."""
        return self._range[1]

    def shares(self, distances: Any) -> Array:
        """Of the reference inputs that lay nearer."""
        return np.interp(distances, self.reference, np.linspace(0, 1, len(self.reference)))

    def familiarity(self, distance: float) -> Familiarity:
        start, limit = self._range
        past = max(0.0, distance - start) / (limit - start)
        return Familiarity(float(self.shares(distance)), distance > limit, 0.5**past**3)


def _limit(distances: Any, share: float) -> float:
    return float(np.quantile(distances, 1 - share))


def _normal_limit(count: int, share: float) -> float:
    return float(stdtrit(count - 2, 1 - share) * np.sqrt(1 + 2 / count))
