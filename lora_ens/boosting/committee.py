"""The fitted stages of one target together. Each row is fused from the modalities that it has."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from lora_ens.boosting.forecast import Forecast
from lora_ens.boosting.fusion import CAUTION, Fusion, Rule
from lora_ens.boosting.learner import Codes, Normal, Targets
from lora_ens.boosting.residuals import Residuals
from lora_ens.boosting.shift.shifts import Shift
from lora_ens.boosting.stage import Stage
from lora_ens.confidence import Array

MIN_SHARED_ROWS = 20
MAX_AVERAGING_GAIN = 0.75  # of the variance


@dataclass(frozen=True)
class Committee:
    """The defaults are those of format versions 1 and 2."""

    stages: Sequence[Stage]
    rule: Rule
    targets: Targets  # of the training rows, as (target - centre) / scale
    centre: float
    scale: float
    bounds: Array | None = None
    residuals: Residuals | None = None  # their sum is fused like one more modality
    caution: float = CAUTION
    _fusions: dict[tuple[int, ...], Fusion] = field(default_factory=dict, init=False, repr=False)

    def forecast(self, frame: pd.DataFrame) -> Forecast:
        return self.fuse(self.parts(frame), [stage.shift(frame) for stage in self.stages])

    def parts(self, frame: pd.DataFrame) -> Normal:
        """Each stage's standardised prediction, and the boosted one if there is one: [rows, parts]."""
        own, boosted = [stage.predict(frame) for stage in self.stages], self.residuals
        return _side_by_side([*own, boosted.predict(own[boosted.first], frame)] if boosted else own)

    def fuse(self, parts: Normal, shifts: Sequence[Shift]) -> Forecast:
        (mean, sigma), weights = np.empty((2, len(parts.mean))), np.zeros_like(parts.mean)
        present = np.isfinite(parts.mean) & np.isfinite(parts.sigma)
        patterns, pattern_of_row = np.unique(present, axis=0, return_inverse=True)
        fusions = []
        for number, pattern in enumerate(patterns):
            rows, (used, fusion) = np.flatnonzero(pattern_of_row == number), self._fusion(pattern)
            cells = np.ix_(rows, used)
            (mean[rows], sigma[rows]), weights[cells] = fusion(Normal(parts.mean[cells], parts.sigma[cells]))
            gain = weights[rows] ** 2 @ self._averaging_gains / (fusion.rmse**2 + 1e-300)
            sigma[rows] *= np.sqrt(1 - gain.clip(max=MAX_AVERAGING_GAIN))
            fusions.append((rows, fusion))
        weights, shift = self._by_modality(weights), Shift(*map(np.column_stack, zip(*shifts)))
        shifted = np.sqrt(sigma**2 + (weights * np.sqrt(shift.rise)).sum(axis=1) ** 2 + shift.far.max(axis=1))
        reasons = shift.reasons[np.arange(len(mean)), shift.reasons.astype(bool).argmax(axis=1)]
        fused, bounds = self._in_units(Normal(mean, shifted)), None
        if self.bounds is not None:
            bounds = self.bounds[np.where(reasons.astype(bool) & shift.far.any(axis=1), 0, 1)].T
            fused = fused._replace(mean=fused.mean.clip(*bounds))
        own = self._in_units(Normal(*(values[:, : len(self.stages)] for values in parts)))
        novelty = np.fmax.reduce(shift.novelty, axis=1)
        return Forecast(
            fused, own, weights, fusions, self.scale * (shifted - sigma), bounds, novelty, reasons
        )

    def held_out_rmse(self) -> tuple[float, float]:
        """With every modality, and with none, in the target's units."""
        count = self._held_out.mean.shape[1]
        every, none = (self._fusion(np.full(count, present))[1].rmse for present in (True, False))
        return self.scale * every, self.scale * none

    def importances(self) -> list[Array]:
        """For each stage's columns, how much the squared error would rise without each."""
        used, fusion = self._fusion(np.ones(self._held_out.mean.shape[1], bool))
        parts, weights = (
            Normal(*(values[:, used] for values in self._held_out)),
            np.zeros_like(self._held_out.mean),
        )
        weights[:, used] = fusion(parts)[1]
        usual = self._by_modality(weights[np.isfinite(parts.mean).all(axis=1)]).mean(axis=0)
        return [weight**2 * stage.importance for weight, stage in zip(usual, self.stages)]

    @cached_property
    def _held_out(self) -> Normal:
        own, boosted = [stage.held_out for stage in self.stages], self.residuals
        return _side_by_side([*own, boosted.held_out(own[boosted.first])] if boosted else own)

    @cached_property
    def _averaging_gains(self) -> Array:
        """For each part, how much smaller its squared error is on new rows than on held-out ones."""
        gains = [stage.averaging_gain for stage in self.stages]
        if boosted := self.residuals:  # later stages may have mended the first one's, so only the last counts
            gains.append(boosted.later[-1][1] ** 2 * boosted.later[-1][2].averaging_gain)
        return np.array(gains)

    def _by_modality(self, weights: Array) -> Array:
        if not self.residuals:
            return weights
        return weights[:, :-1] + weights[:, -1:] * self.residuals.steps(len(self.stages))

    def _fusion(self, present: np.ndarray) -> tuple[Codes, Fusion]:
        """Fitted on the training rows that had these modalities. If too few did, the rarest is left out."""
        known = np.isfinite(self._held_out.mean)
        used = sorted(np.flatnonzero(present).tolist(), key=lambda stage: -known[:, stage].sum())
        while True:
            rows = np.flatnonzero(known[:, used].all(axis=1))
            enough = len(used) <= 1 or len(rows) >= min(MIN_SHARED_ROWS, len(known) / 2)
            if enough and len(np.unique(self.targets.groups[rows])) > 1:
                break
            used.pop()
        if (key := tuple(used)) not in self._fusions:
            parts = Normal(*(values[rows][:, used] for values in self._held_out))
            self._fusions[key] = Fusion.fit(self.rule, parts, self.targets.of(rows), self.caution)
        return np.array(used, np.intp), self._fusions[key]

    def _in_units(self, standard: Normal) -> Normal:
        return Normal(self.centre + self.scale * standard.mean, self.scale * standard.sigma)


def _side_by_side(normals: Sequence[Normal]) -> Normal:
    return Normal(*np.stack(normals, axis=-1))
