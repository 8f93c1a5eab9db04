"""What a base model of the stack provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from lora_ens.boosting.learner import Codes, State
from lora_ens.boosting.trees import each
from lora_ens.confidence import Array

ROWS_AT_ONCE = 8192


class Folded(NamedTuple):
    """Training rows. Each is left out by its fold's model, and some by a second model too."""

    x: np.ndarray  # float32, standardised
    y: Array
    weights: Array
    folds: Codes
    seconds: Codes  # that second fold, or -1

    @property
    def numbers(self) -> range:
        return range(self.folds.max() + 1)

    def weights_without(self, fold: int) -> Array:
        return self.weights * (self.folds != fold) * (self.seconds != fold)


class BaseModel(ABC):
    """One model a fold, fitted without that fold's rows."""

    folds: int

    @abstractmethod
    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        """Return each row's prediction by the model that left it out."""

    @abstractmethod
    def predict_one(self, fold: int, x: np.ndarray) -> Array: ...

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def restore(self, state: State, features: int) -> Self: ...

    def predict_each(self, x: np.ndarray, folds: Codes | None = None) -> Array:
        """[folds, rows]. Given `folds`, a row gets only that fold's prediction, and 0 from the others."""
        found = np.zeros((self.folds, len(x)))

        def look_up(fold: int) -> None:
            rows = np.arange(len(x)) if folds is None else np.flatnonzero(folds == fold)
            for start in range(0, len(rows), ROWS_AT_ONCE):
                part = rows[start : start + ROWS_AT_ONCE]
                found[fold, part] = self.predict_one(fold, x[part])

        each(look_up, range(self.folds), len(x))
        return found

    def predict(self, x: np.ndarray, folds: Codes) -> Array:
        return self.predict_each(x, folds).sum(axis=0)
