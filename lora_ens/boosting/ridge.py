"""Ridge regression, with its penalty chosen on folds."""

import numpy as np
from sklearn.linear_model import Ridge

from lora_ens.boosting.learner import Codes
from lora_ens.confidence import Array


def fit_ridge(x: Array, y: Array, weights: Array, folds: Codes, penalties: Array) -> tuple[Array, Array]:
    """Coefficients, bias last, at the penalty that does best on the folds; and its errors there."""
    errors = np.tile((y - y.mean())[:, None], len(penalties))
    for fold in np.unique(folds) if folds.max() else ():
        left = folds == fold
        each = Ridge(penalties).fit(x[~left], np.tile(y[~left, None], len(penalties)), weights[~left])
        errors[left] = y[left, None] - each.predict(x[left])
    best = len(penalties) - 1 - int((weights @ errors**2)[::-1].argmin())
    ridge = Ridge(penalties[best]).fit(x, y, weights)
    return np.append(ridge.coef_, ridge.intercept_), errors[:, best]
