"""A few extra trees, which stand in for a learner where rows must be held out anew."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.boosting import trees
from lora_ens.boosting.features import encode, fit_encoding
from lora_ens.boosting.learner import Codes, Targets, fold_numbers
from lora_ens.confidence import Array

TREES, FOLDS = 4, 5
MIN_ROWS = 20
MAX_COLUMNS = 16  # of each kind, to try


class Probe:
    """`rows` are the places of its sample in the training table."""

    def __init__(
        self, frame: pd.DataFrame, targets: Targets, rows: Codes, random: np.random.Generator
    ) -> None:
        sample = frame.iloc[rows]
        self.x = encode(fit_encoding(sample), sample).astype(np.float32, order="C")
        self.rows, self.targets, self.random = rows, targets.of(rows), random
        self._usual = self._by_group(self.targets.groups)

    def rise_without(self, left: NDArray[np.bool_]) -> float:
        """On these rows of the sample, when all are held out at once."""
        return _significant(self._squared_errors(left) - self._usual[left])

    def rise_by(self, groups: NDArray) -> float:
        return _significant(self._by_group(groups) - self._usual)

    def _squared_errors(self, left: NDArray[np.bool_]) -> Array:
        (y, weights, _), seed = self.targets, np.random.RandomState(self.random.integers(2**31))
        grown = (
            trees.grow(self.x, y, weights * ~left, seed, splitter="random", min_samples_leaf=2)
            for _ in range(TREES)
        )
        return (y[left] - trees.total(grown, self.x[left]) / TREES) ** 2

    def _by_group(self, groups: NDArray) -> Array:
        folds, squares = fold_numbers(groups, FOLDS, self.random), np.zeros(len(groups))
        for fold in np.unique(folds) if folds.any() else ():
            squares[folds == fold] = self._squared_errors(folds == fold)
        return squares


def _significant(rises: Array) -> float:
    """Their mean; 0 if it is within two standard errors of that."""
    return float(rises.mean()) if rises.mean() > 2 * rises.std() / np.sqrt(len(rises)) else 0.0
