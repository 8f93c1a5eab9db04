"""Boosting on residuals: each modality learns what the better ones left unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import clone

from lora_ens.boosting.catalogue import TEXT_ADAPTERS, name_of
from lora_ens.boosting.fusion import CAUTION_WITH_GROUPS, credence
from lora_ens.boosting.learner import Normal, Targets
from lora_ens.boosting.stage import Stage
from lora_ens.confidence import Array
from lora_ens.data import stream

MIN_GROUPS = 20
MIN_GAIN = 0.02  # of the held-out squared error, for a modality to be added
MAX_STEP, MAX_WEIGHT = 1.5, 4.0


@dataclass(frozen=True)
class Residuals:
    first: int  # the modality that the others correct
    later: list[tuple[int, float, Stage]]  # a modality, its step size, and its learner of residuals

    def held_out(self, first: Normal) -> Normal:
        return self._summed(first, [stage.held_out for _, _, stage in self.later])

    def predict(self, first: Normal, frame: pd.DataFrame) -> Normal:
        """NaN for a row that lacks any of the modalities."""
        return self._summed(first, [stage.predict(frame) for _, _, stage in self.later])

    def steps(self, modalities: int) -> Array:
        """How much each modality counts in the sum."""
        steps = {self.first: 1.0} | {modality: step for modality, step, _ in self.later}
        return np.array([steps.get(modality, 0) for modality in range(modalities)])

    def _summed(self, first: Normal, later: Sequence[Normal]) -> Normal:
        mean = first.mean + sum(step * own.mean for (_, step, _), own in zip(self.later, later))
        return Normal(mean, np.where(np.isfinite(mean), [first, *later][-1].sigma, np.nan))


def fit_residuals(
    stages: Sequence[Stage], frame: pd.DataFrame, targets: Targets, seed: int
) -> Residuals | None:
    """None unless that lowers the held-out error. Rows weigh by the precision of the prediction so far."""
    left_over = [np.mean(np.square(targets.y - np.nan_to_num(stage.held_out.mean))) for stage in stages]
    first, *others = np.argsort(left_over).tolist()
    found = Residuals(first, [])
    for modality in others:
        own, (mean, sigma) = stages[modality], found.held_out(stages[first].held_out)
        errors = np.where(np.isfinite(own.held_out.mean), targets.y - mean, np.nan)
        # A second text adapter would double the longest part of a fit.
        if (
            len(np.unique(targets.groups[np.isfinite(errors)])) < MIN_GROUPS
            or name_of(own.learner) in TEXT_ADAPTERS
        ):
            continue
        precision = np.nan_to_num((np.nanmedian(sigma) / sigma) ** 2, nan=1).clip(1 / MAX_WEIGHT, MAX_WEIGHT)
        left = Targets(errors, targets.weights * precision, targets.groups)
        stage = Stage.fit(
            own.name, own.columns, clone(own.learner), frame, left, stream(seed, own.name, "residuals")
        )
        rows = np.isfinite(errors + stage.held_out.mean)
        fitted, errors = (
            values[rows] * np.sqrt(targets.weights[rows]) for values in (stage.held_out.mean, errors)
        )
        step = float(np.clip(fitted @ errors / (fitted @ fitted + 1e-300), 0, MAX_STEP))
        step *= credence(step * fitted, errors, targets.groups[rows], CAUTION_WITH_GROUPS)
        if np.sum((errors - step * fitted) ** 2) < (1 - MIN_GAIN) * (errors @ errors):
            found = Residuals(first, [*found.later, (modality, step, stage)])
    return found if found.later else None
