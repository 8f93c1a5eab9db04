"""From an answer's measures to the probability that it is right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lora_ens.errors import LoraEnsError
from lora_ens.uncertainty import Array

MIN_OF_EACH_OUTCOME = 10
# A saved calibrator names its own measures, so this list can change without touching stored ensembles.
CALIBRATED_MEASURES = (
    "likelihood",
    "log_likelihood",
    "token_log_likelihood",
    "votes",
    "entropy",
    "peak_entropy",
    "mutual_information",
    "answer_reverse_mutual_information",
)


class Judged(Protocol):
    """A prediction, or a stored row of one."""

    @property
    def measures(self) -> Mapping[str, float]: ...

    @property
    def cut_off(self) -> bool: ...


class CannotCalibrate(LoraEnsError):
    """The answers are nearly all right, or nearly all wrong."""


@dataclass(frozen=True)
class Calibrator:
    """A logistic regression, held as plain numbers."""

    weights: dict[str, float]
    intercept: float

    @classmethod
    def fit(cls, predictions: Sequence[Judged], right: Sequence[bool]) -> "Calibrator":
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        right = [hit for hit, prediction in zip(right, predictions) if not prediction.cut_off]
        predictions = [prediction for prediction in predictions if not prediction.cut_off]
        hits, misses = sum(right), len(right) - sum(right)
        if min(hits, misses) < MIN_OF_EACH_OUTCOME:
            raise CannotCalibrate(
                f"Calibration needs at least {MIN_OF_EACH_OUTCOME} right and {MIN_OF_EACH_OUTCOME} wrong "
                f"answers to learn from, and found {hits} right and {misses} wrong."
            )
        # Rounding keeps the scaler from blowing up a measure that is constant but for float noise.
        features = _features(predictions, CALIBRATED_MEASURES).round(5)
        scaler = StandardScaler().fit(features)
        # The measures overlap heavily; the penalty keeps a few hundred rows from setting them at odds.
        model = LogisticRegression(C=0.3, max_iter=1000).fit(scaler.transform(features), right)
        weights = model.coef_[0] / scaler.scale_
        intercept = float(model.intercept_[0] - weights @ scaler.mean_)
        return cls(dict(zip(CALIBRATED_MEASURES, weights.tolist())), intercept)

    def __call__(self, predictions: Sequence[Judged]) -> Array:
        """An answer that was cut off gets 0: its measures describe a fragment."""
        logits = _features(predictions, list(self.weights)) @ list(self.weights.values()) + self.intercept
        return np.exp(-np.logaddexp(0, -logits)) * [not prediction.cut_off for prediction in predictions]


def _features(predictions: Sequence[Judged], names: Sequence[str]) -> Array:
    return np.array([[p.measures[name] for name in names] for p in predictions]).reshape(-1, len(names))
