"""Regression trees: grown by scikit-learn on threads, and stored as plain arrays."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from joblib import cpu_count
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor
from sklearn.tree._tree import Tree
from threadpoolctl import ThreadpoolController

from lora_ens.boosting.learner import State
from lora_ens.confidence import Array

ROWS_WORTH_THREADS = 256
_SIDES, _libraries = ("left", "right"), cache(ThreadpoolController)
_FIELDS = {"left_child": "i4", "right_child": "i4", "feature": "i4", "threshold": "f8", "impurity": "f4"}


def each[T](job: Callable[[Any], T], items: Iterable[Any], rows: int) -> list[T]:
    if rows < ROWS_WORTH_THREADS:
        return list(map(job, items))
    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(pool.map(job, items))


def grow(x: np.ndarray, y: Array, weights: Array, seed: Any, /, **settings: Any) -> Tree:
    """`x` is float32. Rows of weight 0 are left out."""
    rows = np.flatnonzero(weights)
    uneven = weights[rows] if np.ptp(weights[rows]) else None  # checking them costs a small tree's time
    with config_context(skip_parameter_validation=True):
        return DecisionTreeRegressor(random_state=seed, **settings).fit(x[rows], y[rows], uneven, False).tree_


def boost(x: np.ndarray, y: Array, weights: Array, seed: Any, /, **settings: Any) -> tuple[float, list[Tree]]:
    """Gradient boosting on histograms: a constant, and trees whose sum is added to it."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows = np.flatnonzero(weights)
    model = HistGradientBoostingRegressor(early_stopping=False, random_state=seed, **settings)
    with _libraries().limit(limits=1, user_api="openmp"):  # the folds have the threads
        model.fit(x[rows], y[rows], weights[rows] if np.ptp(weights[rows]) else None)
    grown = [own.nodes for [own] in model._predictors]
    nodes = np.concatenate(grown)
    state = {
        "sizes": np.array(list(map(len, grown))),
        **{f"{side}_child": np.where(nodes["is_leaf"], -1, nodes[side].astype(int)) for side in _SIDES},
        **{"feature": nodes["feature_idx"], "threshold": nodes["num_threshold"]},
        **{"value": nodes["value"].copy(), "impurity": 0},
    }
    return model._baseline_prediction.item(), unpacked(state, x.shape[1])


def total(trees: Iterable[Tree], x: np.ndarray) -> Array:
    """The sum of their predictions."""
    summed = np.zeros(len(x))
    for tree in trees:
        summed += tree.value[:, 0, 0][tree.apply(x)]
    return summed


def packed(trees: Sequence[Tree]) -> State:
    nodes = np.concatenate([tree.__getstate__()["nodes"] for tree in trees])
    return {
        "sizes": np.array([tree.node_count for tree in trees]),
        "value": np.concatenate([tree.value.ravel() for tree in trees]),
        **{name: nodes[name].astype(dtype) for name, dtype in _FIELDS.items()},
    }


def unpacked(state: State, features: int) -> list[Tree]:
    # Releases of scikit-learn differ in how a tree is made, so a grown one shows how.
    stump = grow(np.zeros((1, features), np.float32), np.zeros(1), np.ones(1), 0)
    _, arguments, example = stump.__reduce__()
    nodes = np.zeros(len(state["value"]), example["nodes"].dtype)
    for name in _FIELDS:
        nodes[name] = state[name]
    ends = state["sizes"].cumsum()[:-1]
    parts = zip(np.split(nodes, ends), np.split(state["value"], ends))
    return [_filled(Tree(*arguments), own, values) for own, values in parts]


def _filled(tree: Tree, nodes: np.ndarray, values: Array) -> Tree:
    # scikit-learn follows these numbers unchecked, so a damaged file could crash the process.
    inner, features = np.flatnonzero(nodes["left_child"] != -1), tree.n_features
    children, feature = (
        np.stack([nodes["left_child"], nodes["right_child"]])[:, inner],
        nodes["feature"][inner],
    )
    if (
        not len(nodes)
        or ((children <= inner) | (children >= len(nodes)) | (feature < 0) | (feature >= features)).any()
    ):
        raise ValueError("a tree's nodes do not form a tree")
    tree.__setstate__(
        {"max_depth": 0, "node_count": len(nodes), "nodes": nodes, "values": values[:, None, None]}
    )
    return tree
