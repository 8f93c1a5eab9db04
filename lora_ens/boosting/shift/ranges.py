"""Numbers and dates beyond the training range."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lora_ens.boosting.shift.probe import MAX_COLUMNS, MIN_ROWS, Probe
from lora_ens.confidence import Array

EXTREME_SHARE = 0.2
MAX_STEPS = 1000


def _growth(steps: Array) -> Array:
    """As a random walk's variance nearby, and a trend's farther out."""
    return np.maximum(steps, steps**2)


def _by_extremes(values: Array, probe: Probe) -> tuple[float, float] | None:
    """With the largest values left out: their usual distance from the rest, and the rise at that."""
    known = values[np.isfinite(values)]
    if len(known) < MIN_ROWS or not np.ptp(known):
        return None
    end = min(np.quantile(known, 1 - EXTREME_SHARE, method="lower"), known[known < known.max()].max())
    past = values[values > end] - end
    return past.mean(), probe.rise_without(values > end) / _growth(past / past.mean()).mean()


@dataclass(frozen=True)
class Ranges:
    """Each array is [2, columns]: for the negated values, then for the values."""

    ends: Array  # the largest; NaN in a column without order
    steps: Array  # a distance past the end
    rises: Array  # at that distance

    @classmethod
    def fit(cls, values: Array, ranked: Sequence[int], if_blank: Array, probe: Probe | None) -> Self:
        """A column that is not tried gets its rise if blank, at a quarter of its range."""
        ends = np.fmax.reduce(np.stack([-values, values]), axis=1)
        widths = ends.sum(axis=0)
        steps, rises = (np.tile(own, (2, 1)) for own in (np.fmax(widths / 4, 1e-300), if_blank))
        for column in [own for own in ranked if widths[own] > 0][:MAX_COLUMNS]:
            for side, sign in enumerate((-1, 1)):
                if probe and (found := _by_extremes(sign * values[probe.rows, column], probe)):
                    steps[side, column], rises[side, column] = found
        return cls(ends, steps, rises)

    @property
    def widths(self) -> Array:
        return self.ends.sum(axis=0)

    def beyond(self, values: Array) -> tuple[Array, Array]:
        """[rows, columns], each: how many widths past the range a value lies, and the rise there."""
        past, steps = np.fmax(np.stack([-values, values]) - self.ends[:, None], 0), self.steps[:, None]
        rises = _growth(np.minimum(past, MAX_STEPS * steps) / steps) * self.rises[:, None]
        sizes = np.abs(self.ends[1])
        widths = np.where(self.widths > 0, self.widths, np.fmax(sizes, 1))
        return past.sum(axis=0) / widths, rises.sum(axis=0)
