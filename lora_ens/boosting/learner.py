"""What a modality's learner provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from lora_ens.confidence import Array
from lora_ens.settings import require_number

Codes = NDArray[np.intp]
State = dict[str, Any]  # JSON values and arrays, nested


class Normal(NamedTuple):
    mean: Array
    sigma: Array

    @classmethod
    def mixture(cls, parts: Sequence["Normal"]) -> "Normal":
        """The mean and standard deviation of an equal mixture."""
        means, sigmas = np.swapaxes(parts, 0, 1)
        return cls(means.mean(axis=0), np.sqrt(means.var(axis=0) + (sigmas**2).mean(axis=0)))


class Targets(NamedTuple):
    """One value a row, each."""

    y: Array  # standardised
    weights: Array
    groups: Codes

    def of(self, rows: NDArray) -> "Targets":
        return Targets(self.y[rows], self.weights[rows], self.groups[rows])


def fold_numbers(groups: Codes, folds: int, random: np.random.Generator) -> Codes:
    """Each row's fold. Groups stay whole, and the largest are dealt first, so folds come out about even."""
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.lexsort([random.random(len(sizes)), -sizes])
    there_and_back = np.r_[0:folds, folds - 1 : -1 : -1]
    return there_and_back[np.argsort(order) % len(there_and_back)][codes]


class Learner(BaseEstimator, ABC):
    """Gives a mean and a sigma from one modality's columns. The regressor calibrates the sigma."""

    # The share of the held-out squared error that new rows are spared, as they get the mean of more models.
    averaging_gain = 0.0
    # The same with what the mean of more sigmas adds, which is lost when other modalities are fused in.
    averaging_gain_alone = 0.0

    @abstractmethod
    def fit_held_out(self, frame: pd.DataFrame, targets: Targets, random: np.random.Generator) -> Normal:
        """Fit, and predict each row from what was fitted without that row's group."""

    @abstractmethod
    def predict(self, frame: pd.DataFrame) -> Normal: ...

    @abstractmethod
    def held_out_mean(self, frame: pd.DataFrame, rows: Codes) -> Array:
        """After fitting: for changed copies of these training rows, from what was fitted without them."""

    def disagreement(self, frame: pd.DataFrame) -> Array:
        """The part of sigma that more rows could remove. 0 if the learner cannot tell."""
        return np.zeros(len(frame))

    @abstractmethod
    def state(self) -> State:
        """All that was fitted."""

    @abstractmethod
    def restore(self, state: State) -> Self: ...


class CrossFitted(Learner):
    """One model a fold. Each predicts the rows that it left out; new rows get their mixture."""

    folds: int

    def _inputs(self, frame: pd.DataFrame) -> Any:
        """Work on single rows that involves no fitting, done once for all folds. It must have `take`."""
        return frame

    @abstractmethod
    def _fit_one(self, inputs: Any, targets: Targets, random: np.random.Generator) -> State: ...

    @abstractmethod
    def _predict_one(self, model: State, inputs: Any) -> Normal: ...

    def fit_held_out(self, frame: pd.DataFrame, targets: Targets, random: np.random.Generator) -> Normal:
        require_number("folds", self.folds, 2, 100, whole=True)
        inputs, folds = self._inputs(frame), fold_numbers(targets.groups, self.folds, random)
        self.folds_, held_out = folds, np.empty((2, len(frame)))
        self.models_: list[State] = []
        for fold in np.unique(folds):
            kept, left = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            self.models_.append(self._fit_one(inputs.take(kept, axis=0), targets.of(kept), random))
            held_out[:, left] = self._predict_one(self.models_[-1], inputs.take(left, axis=0))
        return Normal(*held_out)

    def predict(self, frame: pd.DataFrame) -> Normal:
        inputs = self._inputs(frame)
        return Normal.mixture([self._predict_one(model, inputs) for model in self.models_])

    def held_out_mean(self, frame: pd.DataFrame, rows: Codes) -> Array:
        inputs, folds, mean = self._inputs(frame), self.folds_[rows], np.empty(len(rows))
        for fold in np.unique(folds):
            left = np.flatnonzero(folds == fold)
            mean[left] = self._predict_one(self.models_[fold], inputs.take(left, axis=0)).mean
        return mean

    def state(self) -> State:
        return {"models": self.models_}

    def restore(self, state: State) -> Self:
        self.models_ = state["models"]
        return self
