"""Every kind of shift in one table together."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.boosting.features import gaps, kind_of, numbers_of
from lora_ens.boosting.learner import Codes, Learner, State, Targets, fold_numbers
from lora_ens.boosting.screening import is_code
from lora_ens.boosting.shift.blanks import Blanks
from lora_ens.boosting.shift.categories import Categories
from lora_ens.boosting.shift.probe import FOLDS, MAX_COLUMNS, MIN_ROWS, Probe
from lora_ens.boosting.shift.ranges import Ranges
from lora_ens.confidence import Array
from lora_ens.confidence.novelty import Novelty, Vectors

SAMPLE_ROWS, NOVELTY_COLUMNS = 1000, 128
FAR = 3.0  # widths past the range, at which sigma is at least the target's own spread
FLAGGED_DISTANCE, FLAGGED_RISE = 0.25, 0.1  # of the width; of the usual squared error
MAX_RISE = 100.0


class Shift(NamedTuple):
    """A value a row, each."""

    rise: Array
    far: Array  # 0 to 1: how far outside the range the row lies
    novelty: Array
    reasons: NDArray[np.object_]  # why the row is unfamiliar, or None

    @classmethod
    def none(cls, rows: int) -> Self:
        return cls(np.zeros(rows), np.zeros(rows), np.full(rows, np.nan), np.full(rows, None))


def _numbers(frame: pd.DataFrame, kinds: list[str]) -> Array:
    """NaN in the columns of categories."""
    values, own = np.full(frame.shape, np.nan), [n for n, kind in enumerate(kinds) if kind != "category"]
    values[:, own] = numbers_of(frame.iloc[:, own], [kinds[n] for n in own])
    return values


def _vectors(values: Array, centres: Array, ranges: Ranges) -> Vectors:
    read = np.isfinite(centres)
    scaled = (values[:, read] - centres[read]) / ranges.widths[read]
    return Vectors(np.nan_to_num(scaled).clip(-1e3, 1e3), np.ones(len(values)))


def _fit_novelty(
    values: Array, ranked: list[int], ranges: Ranges, folds: Codes
) -> tuple[Array, Novelty | None]:
    """On columns of more than two values: a rare flag would look far from everything."""
    centres = np.full(values.shape[1], np.nan)
    read = [column for column in ranked if pd.Series(values[:, column]).nunique() > 2][:NOVELTY_COLUMNS]
    if not (read and folds.any() and len(values) >= MIN_ROWS):
        return centres, None
    centres[read] = np.nanmedian(values[:, read], axis=0)
    return centres, Novelty.fit(_vectors(values, centres, ranges), folds)


@dataclass(frozen=True)
class Shifts:
    kinds: list[str]  # a column of codes is one of categories
    blanks: Blanks
    categories: list[Categories]
    ranges: Ranges
    centres: Array  # of the columns that novelty reads; NaN for the others
    novelty: Novelty | None

    @classmethod
    def fit(
        cls, learner: Learner, frame: pd.DataFrame, targets: Targets, random: np.random.Generator
    ) -> Self:
        """`learner` has just been fitted on these rows."""
        kinds = ["category" if is_code(column) else kind_of(column) for _, column in frame.items()]
        rows, values = random.permutation(len(frame))[:SAMPLE_ROWS], _numbers(frame, kinds)
        blanks = Blanks.fit(learner, frame, targets.y, rows)
        importance = blanks.importance
        ranked = np.argsort(-importance, kind="stable").tolist()
        unordered = [column for column in ranked if kinds[column] == "category"]
        probed = sorted({*ranked[: 2 * MAX_COLUMNS], *unordered[:MAX_COLUMNS]})
        probe = Probe(frame.iloc[:, probed], targets, rows, random) if len(rows) >= MIN_ROWS else None
        categories = [
            Categories.fit(frame, column, importance[column], probe if rank < MAX_COLUMNS else None)
            for rank, column in enumerate(unordered)
        ]
        ranges = Ranges.fit(values, ranked, importance, probe)
        folds = fold_numbers(targets.groups[rows], FOLDS, random)
        return cls(kinds, blanks, categories, ranges, *_fit_novelty(values[rows], ranked, ranges, folds))

    @classmethod
    def from_saved(cls, saved: State) -> Self:
        nested: State = {
            "blanks": Blanks(**saved["blanks"]),
            "categories": [Categories(**own) for own in saved["categories"]],
            "ranges": Ranges(**saved["ranges"]),
            "novelty": saved["novelty"] and Novelty.from_saved(saved["novelty"]),
        }
        return cls(**saved | nested)

    def of(self, frame: pd.DataFrame) -> Shift:
        found, values, blank = Shift.none(len(frame)), _numbers(frame, self.kinds), gaps(frame)
        if self.novelty:
            distances = self.novelty.distances(_vectors(values, self.centres, self.ranges))
            found.novelty[:] = self.novelty.shares(distances)
            found.reasons[distances > self.novelty.limit] = "its values do not occur together in training"
        (past, rises), new = self.ranges.beyond(values), np.zeros(frame.shape, bool)
        for own in self.categories:
            new[:, own.column] = own.are_new(frame) & ~blank[:, own.column]
            rises[:, own.column] = own.rise * new[:, own.column]
        blank &= self.blanks.filled
        always = (np.array(self.kinds) == "date") | (self.ranges.widths == 0)
        matters = always | (past > FLAGGED_DISTANCE) | (rises > FLAGGED_RISE * self.blanks.usual)
        causes = {
            "is beyond its training range": (past > 0) & matters,
            "has a category that training lacked": new,
            "is blank": blank,
        }
        for cause, cells in causes.items():
            rows, reasons = cells.any(axis=1), np.array([f"{name} {cause}" for name in frame.columns], object)
            found.reasons[rows] = reasons[cells[rows].argmax(axis=1)]
        rise = np.minimum(MAX_RISE, rises.sum(axis=1) + self.blanks.rises(blank))
        return found._replace(rise=rise, far=np.minimum(1, past.max(axis=1) / FAR) ** 2)
