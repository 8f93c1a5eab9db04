"""One modality's turn in the boosting."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.boosting.features import gaps
from lora_ens.boosting.fusion import fit_variance, variance
from lora_ens.boosting.learner import Learner, Normal, Targets
from lora_ens.boosting.shift.blanks import hardly_ever
from lora_ens.boosting.shift.shifts import Shift, Shifts
from lora_ens.confidence import Array
from lora_ens.errors import LoraEnsError

Boosting = Literal["auto", "uncertainty", "loss", "both", "none"]

MIN_WEIGHT = 0.05  # no row drops out because the last learner happened to hit it


@dataclass(frozen=True)
class Stage:
    """Its arrays have a value for each training row: NaN where the row lacks the modality."""

    name: str
    columns: list[int]  # positions in the training table
    learner: Learner
    spread: Array  # calibrates the learner's sigma
    held_out: Normal
    averaging_gain: float = 0.0  # how much smaller the squared error is on new rows than on held-out ones
    shifts: Shifts | None = None  # for a table
    always_present: bool = False

    @classmethod
    def fit(
        cls,
        name: str,
        columns: list[int],
        learner: Learner,
        frame: pd.DataFrame,
        targets: Targets,
        random: np.random.Generator,
        *,
        with_shifts: bool = False,
        alone: bool = False,
    ) -> "Stage":
        """Rows whose target is NaN are left out. `alone`: it is the only modality."""
        present = _present(frame.iloc[:, columns]) & np.isfinite(targets.y)
        if (groups := len(np.unique(targets.groups[present]))) < 2:
            raise LoraEnsError(
                f"Modality {name!r} has values for {groups} group{'s' * (groups != 1)} of rows. It needs two "
                "or more, so that its error can be measured on one that it did not see."
            )
        mean, sigma = raw = np.full((2, len(frame)), np.nan)
        table, own = frame.iloc[present, columns], targets.of(present)
        raw[:, present] = learner.fit_held_out(table, own, random)
        known = np.isfinite(raw).all(axis=0)
        if not known.any():
            raise LoraEnsError(f"The learner of modality {name!r} gave no finite prediction.")
        raw[:, ~known] = np.nan
        errors, weights = (targets.y - mean)[known], targets.weights[known]
        spread = fit_variance(sigma[known, None] ** 2, errors, targets.groups[known], weights)
        share = max(learner.averaging_gain, alone * learner.averaging_gain_alone)
        gain = share * float(np.average(errors**2, weights=weights))
        shifts = Shifts.fit(learner, table, own, random) if with_shifts else None
        always = bool(hardly_ever(~present))
        return cls(
            name, columns, learner, spread, _calibrated(spread, Normal(mean, sigma)), gain, shifts, always
        )

    @property
    def importance(self) -> Array:
        """Of each column. Those that are read together, as texts are, share the prediction's variance."""
        if self.shifts:
            return self.shifts.blanks.importance
        return np.full(len(self.columns), np.nanvar(self.held_out.mean) / len(self.columns))

    def disagreement(self, frame: pd.DataFrame) -> Array:
        present, found = _present(frame.iloc[:, self.columns]), np.zeros(len(frame))
        if present.any():
            found[present] = self.learner.disagreement(frame.iloc[present, self.columns])
        return found

    def shift(self, frame: pd.DataFrame) -> Shift:
        present, found = _present(frame.iloc[:, self.columns]), Shift.none(len(frame))
        if self.shifts and present.any():
            for whole, own in zip(found, self.shifts.of(frame.iloc[present, self.columns])):
                whole[present] = own
        found.reasons[~present & self.always_present] = f"it lacks the modality {self.name}"
        return found

    def predict(self, frame: pd.DataFrame) -> Normal:
        present, raw = _present(frame.iloc[:, self.columns]), np.full((2, len(frame)), np.nan)
        if present.any():
            raw[:, present] = self.learner.predict(frame.iloc[present, self.columns])
        return _calibrated(self.spread, Normal(*raw))

    def row_weights(self, boosting: str, y: Array) -> Array:
        """For the next learner, with mean about 1. A row that lacks this modality gets 1."""
        loss, doubt = np.abs(y - self.held_out.mean) + 1e-12, self.held_out.sigma
        signs = {"uncertainty": [doubt], "loss": [loss], "both": [doubt, loss], "none": [np.ones(len(y))]}
        weights = np.mean([sign / np.nanmean(sign) for sign in signs[boosting]], axis=0)
        return np.nan_to_num(weights, nan=1).clip(min=MIN_WEIGHT)


def _present(frame: pd.DataFrame) -> NDArray[np.bool_]:
    return np.logical_not(gaps(frame).all(axis=1))


def _calibrated(spread: Array, raw: Normal) -> Normal:
    return Normal(raw.mean, np.sqrt(variance(spread, raw.sigma[:, None] ** 2)))
