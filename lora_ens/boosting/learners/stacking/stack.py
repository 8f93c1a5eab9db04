"""Stacking (Breiman 1996): base models, weighted by how they predict rows that they did not see."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from lora_ens.boosting.features import encode, fit_encoding
from lora_ens.boosting.learner import Codes, Learner, Normal, State, Targets, fold_numbers
from lora_ens.boosting.learners.stacking.base import BaseModel, Folded
from lora_ens.boosting.learners.stacking.linear import Linear
from lora_ens.boosting.learners.stacking.perceptrons import Networks
from lora_ens.boosting.learners.stacking.tree_models import BoostedTrees, ExtraTrees
from lora_ens.confidence import Array
from lora_ens.settings import require_number

MODELS: dict[str, type[BaseModel]] = {
    "extra trees": ExtraTrees,
    "extra trees after linear": ExtraTrees,
    "boosted trees": BoostedTrees,
    "networks": Networks,
    "linear": Linear,
}
MARGIN = 0.25  # of a column's range: how far past it the smooth models extrapolate
FOLDS, LARGE_FOLDS, LARGE = 8, 5, 5000  # the last in rows
CLEAR_GAIN = 0.9  # as a ratio of squared errors
SIGMA_TREES, LARGE_SIGMA_TREES = 20, 10  # a fold
MIN_GROUPS_FOR_PAIRS, PAIRED_SHARE, MAX_PAIRED = 50, 0.2, 1500
FEW_PAIRED = 20  # a gain that is measured on this many groups counts half


def _shares(means: Array, y: Array, weights: Array) -> Array:
    """The least-squares weights that are non-negative and sum to 1, drawn towards even ones on few rows."""
    errors = (means - y[:, None]) * np.sqrt(weights)[:, None]
    errors /= np.linalg.norm(errors, axis=0).min() + 1e-9
    count = means.shape[1]
    system = np.vstack([errors, np.eye(count) * np.sqrt(2 / len(y)), np.ones(count)])
    solved = nnls(system, np.append(np.zeros(len(system) - 1), 1))[0]
    return solved / solved.sum()


def _fit_models(rows: Folded, random: np.random.Generator) -> tuple[dict[str, BaseModel], Array]:
    """With their held-out predictions. Boosting starts from the linear model if that helps extra trees."""
    straight = (linear := Linear()).fit(rows, random)
    forests = [ExtraTrees(), ExtraTrees(linear)]
    means = [own.fit(rows, random) for own in forests]
    plain, started = (rows.weights @ (rows.y - own) ** 2 for own in means)
    others = [BoostedTrees(linear if started < CLEAR_GAIN * plain else None), Networks()]
    means += [*(own.fit(rows, random) for own in others), straight]
    return dict(zip(MODELS, [*forests, *others, linear])), np.column_stack(means)


def _second_folds(groups: Codes, folds: Codes, random: np.random.Generator) -> Codes:
    """For some groups, another fold whose model leaves them out as well; -1 for the rest."""
    count, (names, codes) = folds.max() + 1, np.unique(groups, return_inverse=True)
    if count < 3 or len(names) < MIN_GROUPS_FOR_PAIRS:
        return np.full(len(folds), -1)
    chosen = random.random(len(names)) < min(PAIRED_SHARE, MAX_PAIRED / len(names))
    return np.where(chosen[codes], (folds + random.integers(1, count, len(names))[codes]) % count, -1)


@dataclass(eq=False, repr=False)
class StackedModels(Learner):
    """Extra trees, boosted trees, small networks and ridge. More trees learn sigma from their errors.

    Args:
        folds: Default: 8, or 5 on over 5,000 rows.
    """

    folds: int | None = None

    def fit_held_out(self, frame: pd.DataFrame, targets: Targets, random: np.random.Generator) -> Normal:
        count = (FOLDS if len(frame) <= LARGE else LARGE_FOLDS) if self.folds is None else self.folds
        require_number("folds", count, 2, 100, whole=True)
        self.encoding_ = fit_encoding(frame)
        x = encode(self.encoding_, frame)
        self.range_ = np.stack([x.min(axis=0), x.max(axis=0)]) + np.outer(
            [-MARGIN, MARGIN], np.ptp(x, axis=0)
        )
        self.folds_ = folds = fold_numbers(targets.groups, count, random)
        self.scale_ = float(targets.y.std()) or 1.0
        y, weights = targets.y / self.scale_, targets.weights / targets.weights.mean()
        rows = Folded(
            np.ascontiguousarray(x, np.float32),
            y,
            weights,
            folds,
            _second_folds(targets.groups, folds, random),
        )
        self.models_, means = _fit_models(rows, random)
        self.shares_, mean = _shares(means, y, weights), np.empty(len(y))
        for left in (folds == fold for fold in rows.numbers):
            mean[left] = means[left] @ _shares(means[~left], y[~left], weights[~left])
        self.errors_ = ExtraTrees(
            None, SIGMA_TREES if len(y) <= LARGE else LARGE_SIGMA_TREES, max(5, int(len(y) ** 0.35))
        )
        signs = self._signs(rows.x, means, mean)
        size = self.errors_.fit(rows._replace(x=signs, y=np.abs(y - mean)), random)
        if (paired := rows.seconds >= 0).any():
            groups = len(np.unique(targets.groups[paired]))
            gains = self._averaging_gains(rows, means, size) * groups / (groups + FEW_PAIRED)
            self.averaging_gain, self.averaging_gain_alone = gains.tolist()
        return self._normal(mean, size)

    def _averaging_gains(self, rows: Folded, means: Array, size: Array) -> Array:
        """How far the mean of two folds' models lowers (error / sigma)², carried on to the mean of all.

        First with the two means averaged, then with the two sigmas too. The part that averaging removes
        falls as one over the number of models.
        """
        paired = rows.seconds >= 0
        x, seconds = rows.x[paired], rows.seconds[paired]
        mean = (others := self._means(x, seconds)) @ self.shares_
        sizes = np.stack([size[paired], self.errors_.predict(self._signs(x, others, mean), seconds)])
        sizes += 0.1 * size.mean() + 1e-12
        errors = rows.y[paired] - np.stack([means[paired] @ self.shares_, mean])
        ones = np.array([np.mean((errors / own) ** 2) for own in (sizes.mean(axis=0), sizes)])
        two = np.mean((errors.sum(axis=0) / sizes.sum(axis=0)) ** 2)
        return 2 * (ones - two).clip(min=0) / (ones + 1e-12) * (1 - 1 / len(rows.numbers))

    def predict(self, frame: pd.DataFrame) -> Normal:
        x, found = self._encoded(frame), []
        for fold, means in enumerate(
            np.stack([model.predict_each(x) for model in self.models_.values()], axis=2)
        ):
            mean = means @ self.shares_
            found.append((mean, self.errors_.predict_one(fold, self._signs(x, means, mean))))
        return self._normal(*np.mean(found, axis=0))

    def held_out_mean(self, frame: pd.DataFrame, rows: Codes) -> Array:
        return self.scale_ * self._means(self._encoded(frame), self.folds_[rows]) @ self.shares_

    def disagreement(self, frame: pd.DataFrame) -> Array:
        x = self._encoded(frame)
        return self.scale_ * np.vstack(
            [model.predict_each(x) for model in [*self.models_.values()][:-1]]
        ).std(axis=0)

    def _encoded(self, frame: pd.DataFrame) -> np.ndarray:
        return np.ascontiguousarray(encode(self.encoding_, frame).clip(*self.range_), np.float32)

    def _means(self, x: np.ndarray, folds: Codes) -> Array:
        return np.column_stack([model.predict(x, folds) for model in self.models_.values()])

    def _signs(self, x: np.ndarray, means: Array, mean: Array) -> np.ndarray:
        """What the size of an error is learned from. The linear model's gap is mostly its own bias."""
        spreads = means[:, :-1].std(axis=1), np.sqrt((means - mean[:, None]) ** 2 @ self.shares_)
        return np.column_stack([x, mean, *np.sqrt(spreads)]).astype(np.float32, order="C")

    def _normal(self, mean: Array, absolute_error: Array) -> Normal:
        return Normal(self.scale_ * mean, self.scale_ * absolute_error * np.sqrt(np.pi / 2))

    def state(self) -> State:
        return {
            "encoding": self.encoding_,
            "range": self.range_,
            "scale": self.scale_,
            "shares": self.shares_,
            "models": {name: model.state() for name, model in self.models_.items()},
            "errors": self.errors_.state(),
        }

    def restore(self, state: State) -> Self:
        self.encoding_, self.range_ = state["encoding"], state["range"]
        self.scale_, self.shares_, features = state["scale"], state["shares"], len(self.encoding_["centre"])
        self.models_ = {name: MODELS[name]().restore(own, features) for name, own in state["models"].items()}
        self.errors_ = ExtraTrees().restore(state["errors"], features + 3)
        return self
