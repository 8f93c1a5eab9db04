"""Trees: averaged (Geurts et al. 2006), or boosted on squared error (Friedman 2001)."""

from typing import NamedTuple, Self

import numpy as np

from lora_ens.boosting import trees
from lora_ens.boosting.learner import State
from lora_ens.boosting.learners.stacking.base import BaseModel, Folded
from lora_ens.boosting.learners.stacking.linear import Linear
from lora_ens.confidence import Array

MAX_LEAVES = 24_000  # about: on large tables leaves hold more rows, so that a tree's size stays bounded
MAX_FEATURES = 64  # tried at a split; of more, a third
SUBSAMPLE, MAX_SUBSAMPLE = 0.9, 64_000  # a share; rows
# Up to so many rows, boosting splits at random, which overfits less. Beyond, the best splits pay.
RANDOM_SPLITS_UP_TO = 2500
RANDOM_TREE = {"max_depth": 6, "min_samples_leaf": 3}
HISTOGRAM_TREE = {"max_leaf_nodes": 48, "min_samples_leaf": 10, "max_features": 0.5}
MIN_GAIN = 0.002  # of the held-out loss, for more rounds to count as progress


class Schedule(NamedTuple):
    rate: float
    at_once: int  # this and the next, in rounds
    most: int


RANDOM, HISTOGRAM = Schedule(0.16, 10, 160), Schedule(0.1, 30, 360)
PATIENCE = 2  # checks


def _split_settings(x: np.ndarray) -> dict:
    return {"splitter": "random", "max_features": min(x.shape[1], max(MAX_FEATURES, x.shape[1] // 3))}


def _generators(rows: Folded, random: np.random.Generator) -> list[np.random.RandomState]:
    return [np.random.RandomState(random.integers(2**31)) for _ in rows.numbers]


class _TreeSums(BaseModel):
    """A fold's prediction is that of `start`, plus its offset, plus `rate` times the sum of its trees.

    A tree needs many steps to follow a slope, so a linear model can take that part first.
    """

    trees: list[list[trees.Tree]]
    offsets: Array
    rate: float

    def __init__(self, start: Linear | None = None) -> None:
        self.start = start

    def _left_over(self, rows: Folded) -> Array:
        """[folds, rows]"""
        return rows.y - (self.start.predict_each(rows.x) if self.start else np.zeros((len(rows.numbers), 1)))

    def predict_one(self, fold: int, x: np.ndarray) -> Array:
        start = self.start.predict_one(fold, x) if self.start else 0
        return start + self.offsets[fold] + self.rate * trees.total(self.trees[fold], x)

    def state(self) -> State:
        own = {"offsets": self.offsets, "rate": self.rate, "start": self.start and self.start.state()}
        return own | {"trees": list(map(trees.packed, self.trees))}

    def restore(self, state: State, features: int) -> Self:
        self.trees = [trees.unpacked(own, features) for own in state["trees"]]
        self.folds, self.offsets, self.rate = len(self.trees), state["offsets"], state["rate"]
        self.start = Linear().restore(state["start"], features) if state.get("start") else None
        return self


class ExtraTrees(_TreeSums):
    def __init__(self, start: Linear | None = None, count: int = 8, min_leaf: int = 1) -> None:
        self.start, self.count, self.min_leaf = start, count, min_leaf

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        leaf, errors = max(self.min_leaf, 1 + len(rows.y) // MAX_LEAVES), self._left_over(rows)
        settings, generators = _split_settings(rows.x) | {"min_samples_leaf": leaf}, _generators(rows, random)

        def forest(fold: int) -> list[trees.Tree]:
            given = rows.x, errors[fold], rows.weights_without(fold), generators[fold]
            return [trees.grow(*given, **settings) for _ in range(self.count)]

        self.trees = trees.each(forest, rows.numbers, len(rows.y))
        self.folds, self.offsets, self.rate = len(self.trees), np.zeros(len(self.trees)), 1 / self.count
        return self.predict(rows.x, rows.folds)


class BoostedTrees(_TreeSums):
    """All folds stop at the same round, so that no fold's own rows choose it."""

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        count, generators, errors = len(rows.y), _generators(rows, random), self._left_over(rows)
        plan, kept = RANDOM if count <= RANDOM_SPLITS_UP_TO else HISTOGRAM, rows.weights_without
        self.folds, self.trees = len(errors), [[] for _ in errors]
        self.offsets, self.rate = np.zeros(self.folds), plan.rate if plan is RANDOM else 1.0

        def drawn(fold: int) -> tuple[np.ndarray, Array, Array, np.random.RandomState]:
            weights = kept(fold) * (generators[fold].random(count) < min(SUBSAMPLE, MAX_SUBSAMPLE / count))
            return rows.x, errors[fold], weights if weights.any() else kept(fold), generators[fold]

        def add(fold: int, offset: float, grown: list[trees.Tree]) -> None:
            self.offsets[fold] += offset
            self.trees[fold] += grown
            errors[fold] -= offset + self.rate * trees.total(grown, rows.x)

        def at_random(fold: int) -> None:
            for _ in range(plan.at_once):
                add(fold, 0, [trees.grow(*drawn(fold), **_split_settings(rows.x), **RANDOM_TREE)])

        def on_histograms(fold: int) -> None:
            add(
                fold,
                *trees.boost(*drawn(fold), learning_rate=plan.rate, max_iter=plan.at_once, **HISTOGRAM_TREE),
            )

        least, best, stalled = np.inf, (0, self.offsets, rows.y), 0
        while len(self.trees[0]) < plan.most and stalled < PATIENCE:
            trees.each(at_random if plan is RANDOM else on_histograms, rows.numbers, count)
            now = errors[rows.folds, np.arange(count)]
            loss = float(rows.weights @ now**2)
            stalled = 0 if loss < (1 - MIN_GAIN) * least else stalled + 1
            if loss < least:
                least, best = loss, (len(self.trees[0]), self.offsets.copy(), rows.y - now)
        rounds, self.offsets, held_out = best
        self.trees = [own[:rounds] for own in self.trees]
        return held_out
