"""One target's predictive distribution for some rows."""

import logging
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lora_ens.boosting.fusion import Fusion
from lora_ens.boosting.learner import Normal
from lora_ens.confidence import Array
from lora_ens.settings import require_number

logger = logging.getLogger(__name__)

# Of the targets at an extreme, for it to be the end of a scale.
MIN_PILE, PILE_SHARE, CLEAR_PILE_SHARE = 3, 0.02, 0.1
MIN_ROWS = 20


def natural_bounds(y: Array) -> Array:
    """[2, 2]: the low and high bound for any row, then for one within the training range.

    The first keeps the sign, and an extreme at which many targets pile up, as ratings do at five stars. The
    second also keeps to 1 or 100, and to a smaller pile.
    """
    signed = [0 if y.min() >= 0 else -np.inf, 0 if y.max() <= 0 else np.inf]
    if len(y) < MIN_ROWS:
        return np.array([signed, signed], float)
    top = next((end for end in (1, 100) if y.min() >= 0 and y.max() <= end), signed[1])
    ends = np.array([y.min(), y.max()])
    piles = (y[:, None] == ends).sum(axis=0)
    clear, some = (piles >= max(MIN_PILE, share * len(y)) for share in (CLEAR_PILE_SHARE, PILE_SHARE))
    return np.array([np.where(clear, ends, signed), np.where(some, ends, [signed[0], top])], float)


class Forecast(NamedTuple):
    """In the target's units."""

    fused: Normal  # [rows]
    parts: Normal  # [rows, modalities]; NaN where a row lacks one
    weights: Array  # [rows, modalities]
    fusions: list[tuple[np.ndarray, Fusion]]  # each with the rows that it fused
    widening: Array  # the part of sigma that is due to shift
    bounds: Array | None  # [2, rows]. Format versions 1 and 2 have none, and symmetric intervals.
    novelty: Array
    reasons: NDArray[np.object_]  # why a row is unfamiliar, or None

    @property
    def unfamiliar(self) -> NDArray[np.bool_]:
        return self.reasons.astype(bool)

    def quantile(self, probability: float) -> Array:
        """Held-out errors give the distribution its shape. What shift adds is taken to be normal."""
        require_number("quantile", probability, 0.00005, 0.99995)
        reach = np.empty(len(self.weights))
        for rows, fusion in self.fusions:
            reach[rows] = fusion.reach(probability, symmetric=self.bounds is None)
        mean, sigma = self.fused
        values = mean + reach * (sigma - self.widening) + ndtri(probability) * self.widening
        return values if self.bounds is None else values.clip(*self.bounds)

    def interval(self, level: float) -> tuple[Array, Array]:
        require_number("level", level, 0.001, 0.9999)
        if (groups := min(fusion.groups for _, fusion in self.fusions)) < level / (1 - level) - 1e-6:
            logger.warning(
                "%.0f rows or groups are too few for level %s: coverage may be lower.", groups, level
            )
        return self.quantile(round((1 - level) / 2, 12)), self.quantile(round((1 + level) / 2, 12))
