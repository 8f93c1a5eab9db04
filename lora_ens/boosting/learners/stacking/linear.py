"""Ridge regression: a base model, and where the trees start from."""

from typing import Self

import numpy as np

from lora_ens.boosting.learner import State
from lora_ens.boosting.learners.stacking.base import BaseModel, Folded
from lora_ens.boosting.ridge import fit_folds
from lora_ens.confidence import Array

PENALTIES = np.logspace(-3, 4, 8)


class Linear(BaseModel):
    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        _, self.coefficients, errors = fit_folds(
            rows.x.astype(float), rows.y, rows.weights, rows.folds, PENALTIES
        )
        self.folds = len(self.coefficients)
        return rows.y - errors

    def predict_one(self, fold: int, x: np.ndarray) -> Array:
        return x @ self.coefficients[fold, :-1] + self.coefficients[fold, -1]

    def state(self) -> State:
        return {"coefficients": self.coefficients, "folds": self.folds}

    def restore(self, state: State, features: int) -> Self:
        self.folds = state["folds"]  # in format version 3 they share one row of coefficients
        self.coefficients = np.broadcast_to(state["coefficients"], (self.folds, features + 1)).copy()
        return self
