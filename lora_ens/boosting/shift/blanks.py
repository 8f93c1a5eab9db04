"""Columns that are blank, though they hardly ever were in training."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.boosting.features import gaps
from lora_ens.boosting.learner import Codes, Learner
from lora_ens.confidence import Array

MIN_GAPS, MIN_GAP_SHARE = 5, 0.05  # in training; either makes a gap familiar
MAX_BLOCKS = 64  # in a wider table, neighbouring columns are blanked together
BLANKED_ROWS, MIN_ROWS_A_BLOCK, CELLS_AT_ONCE = 4000, 200, 2_000_000


def hardly_ever(missing: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """[rows, ...] -> [...]."""
    return missing.sum(axis=0) < min(MIN_GAPS, MIN_GAP_SHARE * len(missing))


def _held_out(learner: Learner, frame: pd.DataFrame, rows: Codes, blocks: Codes) -> Array:
    """Predictions [rows, 1 + blocks]: for the rows as they are, then with each block blank."""
    cases, found = np.arange(-1, blocks.max() + 1), []
    passes = min(len(cases), 1 + len(cases) * len(rows) * len(blocks) // CELLS_AT_ONCE)
    for own in np.array_split(cases, passes):
        repeated, blank = np.tile(rows, len(own)), np.repeat(own, len(rows))[:, None] == blocks
        table = frame.iloc[repeated].reset_index(drop=True).mask(blank)
        found.append(learner.held_out_mean(table, repeated).reshape(len(own), -1))
    return np.vstack(found).T


@dataclass(frozen=True)
class Blanks:
    """The changes that several blanks make to an error are taken to add up."""

    filled: NDArray[np.bool_]  # the columns that were hardly ever blank
    blocks: Codes  # each column's
    moments: Array  # the mean products of a held-out error and its change with each block blank

    @classmethod
    def fit(cls, learner: Learner, frame: pd.DataFrame, y: Array, rows: Codes) -> Self:
        """`learner` has just been fitted on `frame`. `rows` is a sample."""
        count = min(frame.shape[1], MAX_BLOCKS)
        blocks = np.arange(frame.shape[1]) * count // frame.shape[1]
        rows = rows[: max(MIN_ROWS_A_BLOCK, BLANKED_ROWS // count)]
        errors = y[rows, None] - _held_out(learner, frame, rows, blocks)
        errors = errors[np.isfinite(errors).all(axis=1)]
        errors[:, 1:] -= errors[:, :1]
        return cls(hardly_ever(gaps(frame)), blocks, errors.T @ errors / max(1, len(errors)))

    @property
    def usual(self) -> float:
        """The squared error with no blank."""
        return float(self.moments[0, 0])

    @property
    def importance(self) -> Array:
        """The rise with each column blank."""
        sizes = np.bincount(self.blocks)
        return (self._rises(np.eye(len(sizes))) / sizes)[self.blocks]

    def rises(self, blank: NDArray[np.bool_]) -> Array:
        """[rows, columns] -> [rows]."""
        return self._rises(
            np.logical_or.reduceat(blank, np.unique(self.blocks, return_index=True)[1], axis=1)
        )

    def _rises(self, blank: NDArray) -> Array:
        return ((blank @ self.moments[1:, 1:] + 2 * self.moments[0, 1:]) * blank).sum(axis=1).clip(min=0)
