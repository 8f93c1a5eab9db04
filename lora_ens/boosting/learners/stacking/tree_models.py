"""Extremely randomised trees (Geurts et al. 2006): averaged, or boosted on squared error (Friedman 2001)."""

from typing import Self

import numpy as np

from lora_ens.boosting import trees
from lora_ens.boosting.learner import State
from lora_ens.boosting.learners.stacking.base import BaseModel, Folded
from lora_ens.confidence import Array

MAX_LEAVES = 24_000  # about: on large tables leaves hold more rows, so that a tree's size stays bounded
MAX_FEATURES = 64  # tried at a split; of more, a third
RATE, DEPTH, MIN_LEAF, SUBSAMPLE = 0.12, 6, 3, 0.8
MAX_ROUNDS, ROUNDS_AT_ONCE, PATIENCE = 300, 20, 40
MAX_SUBSAMPLE = 32_000  # rows


def _split_settings(x: np.ndarray) -> dict:
    return {"splitter": "random", "max_features": min(x.shape[1], max(MAX_FEATURES, x.shape[1] // 3))}


def _generators(rows: Folded, random: np.random.Generator) -> list[np.random.RandomState]:
    return [np.random.RandomState(random.integers(2**31)) for _ in rows.numbers]


class _TreeSums(BaseModel):
    """A fold's prediction is its offset, plus `rate` times the sum of its trees."""

    trees: list[list[trees.Tree]]
    offsets: Array
    rate: float

    def predict_one(self, fold: int, x: np.ndarray) -> Array:
        return self.offsets[fold] + self.rate * trees.total(self.trees[fold], x)

    def state(self) -> State:
        return {"trees": list(map(trees.packed, self.trees)), "offsets": self.offsets, "rate": self.rate}

    def restore(self, state: State, features: int) -> Self:
        self.trees = [trees.unpacked(own, features) for own in state["trees"]]
        self.folds, self.offsets, self.rate = len(self.trees), state["offsets"], state["rate"]
        return self


class ExtraTrees(_TreeSums):
    def __init__(self, count: int = 16, min_leaf: int = 1) -> None:
        self.count, self.min_leaf = count, min_leaf

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        leaf = max(self.min_leaf, 1 + len(rows.y) // MAX_LEAVES)
        settings, generators = _split_settings(rows.x) | {"min_samples_leaf": leaf}, _generators(rows, random)

        def forest(fold: int) -> list[trees.Tree]:
            weights = rows.weights_without(fold)
            return [
                trees.grow(rows.x, rows.y, weights, generators[fold], **settings) for _ in range(self.count)
            ]

        self.trees = trees.each(forest, rows.numbers, len(rows.y))
        self.folds, self.offsets, self.rate = len(self.trees), np.zeros(len(self.trees)), 1 / self.count
        return self.predict(rows.x, rows.folds)


class BoostedTrees(_TreeSums):
    """All folds stop at the same round, so that no fold's own rows choose it."""

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        count, generators = len(rows.y), _generators(rows, random)
        growth = max(0, int(np.log(count / 1000) / np.log(3)))  # deeper trees and larger leaves for more rows
        settings = _split_settings(rows.x) | {
            "max_depth": DEPTH + growth,
            "min_samples_leaf": MIN_LEAF + 3 * growth,
        }
        share, kept = min(SUBSAMPLE, MAX_SUBSAMPLE / count), [rows.weights_without(n) for n in rows.numbers]
        self.offsets = np.array([np.average(rows.y, weights=weights) for weights in kept])
        self.folds, self.rate, self.trees = len(kept), RATE, [[] for _ in kept]
        errors = rows.y - self.offsets[:, None]  # [folds, rows]

        def advance(fold: int) -> None:
            for _ in range(ROUNDS_AT_ONCE):
                weights = kept[fold] * (generators[fold].random(count) < share)
                weights = weights if weights.any() else kept[fold]
                self.trees[fold].append(
                    trees.grow(rows.x, errors[fold], weights, generators[fold], **settings)
                )
                errors[fold] -= RATE * trees.total(self.trees[fold][-1:], rows.x)

        least, best, held_out = np.inf, 0, rows.y
        while len(self.trees[0]) < min(MAX_ROUNDS * (1 + min(1, growth)), best + PATIENCE):
            trees.each(advance, rows.numbers, count)
            now = errors[rows.folds, np.arange(count)]
            if (loss := float(rows.weights @ now**2)) < least:
                least, best, held_out = loss, len(self.trees[0]), rows.y - now
        self.trees = [own[:best] for own in self.trees]
        return held_out
