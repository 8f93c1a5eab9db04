"""Ridge regression, with its penalty chosen on folds."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import Ridge

from lora_ens.boosting.learner import Codes
from lora_ens.confidence import Array


class FoldedRidge(NamedTuple):
    penalty: float
    coefficients: Array  # [folds, features + 1], bias last: each fitted without its fold
    errors: Array  # each row's, under the fit that left it out


def fit_folds(x: Array, y: Array, weights: Array, folds: Codes, penalties: Array) -> FoldedRidge:
    """At the penalty that does best on the folds."""
    errors = np.tile((y - y.mean())[:, None], len(penalties))
    coefficients = np.zeros((folds.max() + 1, len(penalties), x.shape[1] + 1))
    for fold in np.unique(folds) if folds.max() else ():
        left = folds == fold
        each = Ridge(penalties).fit(x[~left], np.tile(y[~left, None], len(penalties)), weights[~left])
        coefficients[fold] = np.column_stack([each.coef_, each.intercept_])
        errors[left] = y[left, None] - x[left] @ each.coef_.T - each.intercept_
    best = len(penalties) - 1 - int((weights @ errors**2)[::-1].argmin())
    return FoldedRidge(penalties[best], coefficients[:, best], errors[:, best])


def fit_ridge(x: Array, y: Array, weights: Array, folds: Codes, penalties: Array) -> tuple[Array, Array]:
    """Coefficients on all rows, bias last; and the errors on the folds."""
    penalty, _, errors = fit_folds(x, y, weights, folds, penalties)
    ridge = Ridge(penalty).fit(x, y, weights)
    return np.append(ridge.coef_, ridge.intercept_), errors
