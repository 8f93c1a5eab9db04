"""A random forest that draws whole groups, so that its out-of-bag predictions are honest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import erfcx

from lora_ens.boosting.features import encode, fit_encoding
from lora_ens.boosting.learner import Codes, Learner, Normal, State, Targets
from lora_ens.boosting.trees import Tree, each, grow, packed, unpacked
from lora_ens.confidence import Array
from lora_ens.settings import require_number, require_one_of

STYLES: dict[str, dict] = {"classic": {}, "narrow": {"max_features": 0.34}, "random": {"splitter": "random"}}
TRIAL_TREES = 20
MAX_LEAVES = 8192  # about: on large tables leaves hold more rows, so that a tree's size stays bounded
ROWS_AT_ONCE = 16384


@dataclass(eq=False, repr=False)
class Forest(Learner):
    """Trees on bootstrap samples of the groups.

    Args:
        trees: How many.
        sigma: "spread" is that of the trees' predictions and within their leaves. "jackknife" is the
            infinitesimal jackknife (Wager, Hastie and Efron 2014).
        style: "classic" searches every threshold of every column, "narrow" of a third of the columns, and
            "random" draws one threshold a column. "auto" grows a few trees of each, and the rest in the
            style with the least out-of-bag error.
    """

    trees: int = 200
    sigma: str = "spread"
    style: str = "auto"

    def fit_held_out(self, frame: pd.DataFrame, targets: Targets, random: np.random.Generator) -> Normal:
        require_number("trees", self.trees, TRIAL_TREES, 10_000, whole=True)
        require_one_of("sigma", self.sigma, ("spread", "jackknife"))
        require_one_of("style", self.style, ("auto", *STYLES))
        self.encoding_ = fit_encoding(frame)
        x = encode(self.encoding_, frame).astype(np.float32)
        names, groups = np.unique(targets.groups, return_inverse=True)
        draws = random.integers(len(names), size=(self.trees, len(names)), dtype=np.int32)
        for draw in draws:
            draw[:] = np.bincount(draw, minlength=len(names))
        seeds = random.integers(2**31, size=self.trees)

        def grown(style: str, numbers: range) -> list[Tree]:
            settings = STYLES[style] | {"min_samples_leaf": 1 + len(x) // MAX_LEAVES}

            def one(number: int) -> Tree:
                return grow(x, targets.y, draws[number, groups] * targets.weights, seeds[number], **settings)

            return each(one, numbers, len(x))

        trials = {
            style: grown(style, range(TRIAL_TREES)) for style in STYLES if self.style in ("auto", style)
        }
        self.unseen_ = (draws == 0)[:, groups]
        unseen = self.unseen_[:TRIAL_TREES]
        style = min(trials, key=lambda style: _error_of_many(trials[style], x, targets.y, unseen))
        self.trees_ = trials[style] + grown(style, range(TRIAL_TREES, self.trees))
        self.groups_, self.overlap_ = len(names), np.zeros((0, 0))
        if self.sigma == "jackknife":
            centred = (draws - draws.mean(axis=0)).astype(np.float32)
            self.overlap_ = centred @ centred.T
        return self._predict(x, lambda rows: self.unseen_[:, rows])

    def held_out_mean(self, frame: pd.DataFrame, rows: Codes) -> Array:
        x = encode(self.encoding_, frame).astype(np.float32)
        return self._predict(x, lambda part: self.unseen_[:, rows[part]]).mean

    def predict(self, frame: pd.DataFrame) -> Normal:
        return self._predict(encode(self.encoding_, frame).astype(np.float32), None)

    def _predict(self, x: np.ndarray, voters: Callable[[slice], np.ndarray] | None) -> Normal:
        """`voters` says, [trees, rows], which trees count. A row with none gets NaN."""
        parts = (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(x), ROWS_AT_ONCE))
        return Normal(
            *np.hstack([self._average(x[rows], voters(rows) if voters else None) for rows in parts])
        )

    def _average(self, x: np.ndarray, voters: np.ndarray | None) -> Array:
        x = np.ascontiguousarray(x)
        counted = np.ones((len(self.trees_), len(x)), bool) if voters is None else voters
        values, within = np.zeros((2, *counted.shape))

        def look_up(number: int) -> None:
            tree, rows = self.trees_[number], slice(None) if voters is None else voters[number]
            leaves = tree.apply(x[rows])
            values[number, rows], within[number, rows] = tree.value[leaves, 0, 0], tree.impurity[leaves]

        each(look_up, range(len(self.trees_)), len(x))
        trees = np.where(counted.any(axis=0), counted.sum(axis=0), np.nan)
        mean = values.sum(axis=0) / trees
        deviations = (values - mean) * counted
        between = (deviations**2).sum(axis=0) / trees
        if self.sigma == "spread":
            variance = between + within.astype(np.float32).sum(axis=0, dtype=float).clip(min=0) / trees
        else:
            raw = (deviations * (self.overlap_ @ deviations)).sum(axis=0) / trees**2
            noise = between / trees
            variance = _positive(raw - self.groups_ * noise, np.sqrt(2 * self.groups_) * noise)
        return np.stack([mean, np.sqrt(variance)])

    def state(self) -> State:
        return {"encoding": self.encoding_, "groups": self.groups_, "overlap": self.overlap_} | packed(
            self.trees_
        )

    def restore(self, state: State) -> Self:
        self.encoding_, self.groups_, self.overlap_ = state["encoding"], state["groups"], state["overlap"]
        self.trees_ = unpacked(state, len(self.encoding_["centre"]))
        return self


def _error_of_many(trees: list[Tree], x: np.ndarray, y: Array, unseen: np.ndarray) -> float:
    """The squared error that many such trees would have: the mean product of two trees' errors."""
    errors = (np.array([tree.predict(x)[:, 0] for tree in trees]) - y) * unseen
    pairs = unseen.sum(axis=0) * (unseen.sum(axis=0) - 1)
    return float((errors.sum(axis=0) ** 2 - (errors**2).sum(axis=0)).sum() / max(1, pairs.sum()))


def _positive(estimate: Array, error: Array) -> Array:
    """With a few hundred trees, the debiased jackknife is often negative. This is the mean of its normal
    error distribution over positive values only."""
    return (estimate + error * np.sqrt(2 / np.pi) / erfcx(-estimate / (error * np.sqrt(2) + 1e-300))).clip(0)
