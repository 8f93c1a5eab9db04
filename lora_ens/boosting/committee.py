"""The fitted stages together. Each row is fused from the modalities that it has."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lora_ens.boosting.fusion import Fusion, Rule
from lora_ens.boosting.learner import Codes, Normal
from lora_ens.boosting.stage import Stage
from lora_ens.confidence import Array

MIN_SHARED_ROWS = 20


class Forecast(NamedTuple):
    """In the target's units."""

    fused: Normal  # [rows]
    parts: Normal  # [rows, modalities]; NaN where a row lacks one
    weights: Array  # [rows, modalities]
    fusions: list[tuple[np.ndarray, Fusion]]  # each with the rows that it fused

    def interval(self, level: float) -> tuple[Array, Array]:
        reach = np.empty(len(self.weights))
        for rows, fusion in self.fusions:
            reach[rows] = fusion.reach(level)
        mean, sigma = self.fused
        return mean - reach * sigma, mean + reach * sigma


class Committee:
    """`y` is the standardised training target: (target - centre) / scale."""

    def __init__(
        self, stages: Sequence[Stage], rule: Rule, y: Array, groups: Codes, centre: float, scale: float
    ) -> None:
        self.stages, self.rule, self.y, self.groups = list(stages), rule, y, groups
        self.centre, self.scale = centre, scale
        self._held_out = _side_by_side([stage.held_out for stage in stages])
        self._fusions: dict[tuple[int, ...], Fusion] = {}

    def forecast(self, frame: pd.DataFrame) -> Forecast:
        return self.fuse(self.parts(frame))

    def parts(self, frame: pd.DataFrame) -> Normal:
        """Each stage's standardised prediction: [rows, modalities]."""
        return _side_by_side([stage.predict(frame) for stage in self.stages])

    def fuse(self, parts: Normal) -> Forecast:
        fused, weights = np.empty((2, len(parts.mean))), np.zeros_like(parts.mean)
        patterns, pattern_of_row = np.unique(np.isfinite(parts).all(axis=0), axis=0, return_inverse=True)
        fusions = []
        for number, pattern in enumerate(patterns):
            rows, (used, fusion) = np.flatnonzero(pattern_of_row == number), self._fusion(pattern)
            cells = np.ix_(rows, used)
            fused[:, rows], weights[cells] = fusion(Normal(parts.mean[cells], parts.sigma[cells]))
            fusions.append((rows, fusion))
        return Forecast(self._in_units(Normal(*fused)), self._in_units(parts), weights, fusions)

    def held_out_rmse(self) -> tuple[float, float]:
        """With every modality, and with none, in the target's units."""
        every, none = (self._fusion(np.full(len(self.stages), present))[1].rmse for present in (True, False))
        return self.scale * every, self.scale * none

    def _fusion(self, present: np.ndarray) -> tuple[Codes, Fusion]:
        """Fitted on the training rows that had these modalities. If too few did, the rarest is left out."""
        known = np.isfinite(self._held_out.mean)
        used = sorted(np.flatnonzero(present).tolist(), key=lambda stage: -known[:, stage].sum())
        while True:
            rows = known[:, used].all(axis=1)
            enough = len(used) <= 1 or rows.sum() >= min(MIN_SHARED_ROWS, len(known) / 2)
            if enough and len(np.unique(self.groups[rows])) > 1:
                break
            used.pop()
        if (key := tuple(used)) not in self._fusions:
            parts = Normal(*(values[rows][:, used] for values in self._held_out))
            self._fusions[key] = Fusion.fit(self.rule, parts, self.y[rows], self.groups[rows])
        return np.array(used, np.intp), self._fusions[key]

    def _in_units(self, standard: Normal) -> Normal:
        return Normal(self.centre + self.scale * standard.mean, self.scale * standard.sigma)


def _side_by_side(normals: Sequence[Normal]) -> Normal:
    return Normal(*np.stack(normals, axis=-1))
