"""From each modality's prediction to one mean, one sigma and a conformal interval.

Everything here is fitted on held-out predictions: those of learners that had not seen the row's group.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import nnls

from lora_ens.boosting.learner import Codes, Normal, Targets, fold_numbers
from lora_ens.confidence import Array, conformal
from lora_ens.data import stream

Rule = Literal["learned", "mean", "inverse_sigma"]

FOLDS = 10
MIN_VARIANCE = 1e-12  # of a standardised target
VARIANCE_STEPS = 100
# How many times the noise between groups counts against a fit. At least twice, as two that happen to be alike
# each predict the other; more so for groups of many rows, which a learner can recognise.
CAUTION, CAUTION_WITH_GROUPS = 2.0, 4.0


def effective_groups(groups: Codes) -> float:
    """How many groups of equal size would say as much."""
    return len(groups) ** 2 / float((np.bincount(groups).astype(float) ** 2).sum())


def fit_variance(signs: Array, errors: Array, groups: Codes, weights: Array | None = None) -> Array:
    """The coefficients >= 0 under which `variance` gives these errors the highest normal likelihood.

    `signs` is [rows, signs of doubt], each a variance. One imagined group has no sign of doubt and a
    typical error, so that a few lucky rows cannot bring sigma near zero.
    """
    weights = np.ones(len(errors)) if weights is None else weights / weights.mean()
    squared = np.append(errors**2, np.mean(weights * errors**2)) + MIN_VARIANCE
    x = np.column_stack([np.ones(len(squared)), np.vstack([signs, np.zeros(signs.shape[1])])])
    weighted = x.T * np.append(weights, len(errors) / effective_groups(groups))
    coefficients = squared[-1] / x.shape[1] / (x.mean(axis=0) + MIN_VARIANCE)
    for _ in range(VARIANCE_STEPS):  # multiplicative updates: each keeps the sign and raises the likelihood
        fitted = x @ coefficients
        coefficients *= weighted @ (squared / fitted**2) / (weighted @ (1 / fitted)).clip(min=1e-300)
    return coefficients


def variance(coefficients: Array, signs: Array) -> Array:
    return coefficients[0] + signs @ coefficients[1:]


def _shares(scores: Array) -> Array:
    return scores / scores.sum(axis=1, keepdims=True)


def _fit_blend(rule: Rule, parts: Normal, targets: Targets, caution: float) -> tuple[float, Array]:
    """The training mean and, for learned fusion, a coefficient for each modality and one for precision."""
    centre, roots = float(np.average(targets.y, weights=targets.weights)), np.sqrt(targets.weights)
    if rule != "learned" or not parts.mean.size:
        return centre, np.zeros(parts.mean.shape[1] + 1)
    offsets = parts.mean - centre
    by_precision = (offsets * _shares(parts.sigma**-2)).sum(axis=1)
    x, y = np.column_stack([offsets, by_precision]) * roots[:, None], (targets.y - centre) * roots
    coefficients = nnls(x, y)[0]
    return centre, coefficients * credence(
        x @ coefficients, y, targets.groups, caution * np.count_nonzero(coefficients)
    )


def credence(fitted: Array, y: Array, groups: Codes, caution: float) -> float:
    """How much of a fit to keep: among few groups, some of it is luck (James-Stein shrinkage)."""
    count, explained = len(np.unique(groups)), float(fitted @ y)
    if count < 2 or explained <= 0:
        return 0.0
    noise = (np.bincount(groups, fitted * (y - fitted)) ** 2).sum() * count / (count - 1)
    return max(0.0, 1 - caution * noise / explained**2)


def _blend(rule: Rule, centre: float, coefficients: Array, parts: Normal) -> tuple[Array, Array, Array]:
    """The mean, its signs of doubt, and the weights [rows, modalities].

    Learned weights need not sum to 1. Above it, modalities add up; below it, the training mean has the rest.
    """
    if rule == "learned":
        weights = coefficients[:-1] + coefficients[-1] * _shares(parts.sigma**-2)
    else:
        weights = _shares(1 / parts.sigma if rule == "inverse_sigma" else np.ones_like(parts.sigma))
    shares = _shares(weights + 1e-9)
    typical = (shares * parts.mean).sum(axis=1, keepdims=True)
    sigma, discord = (shares * parts.sigma).sum(axis=1), (shares * (parts.mean - typical) ** 2).sum(axis=1)
    return (
        centre + (weights * (parts.mean - centre)).sum(axis=1),
        np.column_stack([sigma**2, discord]),
        weights,
    )


@dataclass(frozen=True)
class Fusion:
    """For one set of modalities. With none, it is the training mean."""

    rule: Rule
    centre: float
    blend: Array
    spread: Array
    scores: Array  # error / sigma of the held-out rows
    weights: Array | None  # theirs, if they differ
    groups: float
    rmse: float  # of those rows

    @classmethod
    def fit(cls, rule: Rule, parts: Normal, targets: Targets, caution: float) -> "Fusion":
        """`parts` holds [rows, modalities]. Errors come from blends that did not see the row's group."""
        y, weights, groups = targets
        folds = fold_numbers(groups, FOLDS, stream("fusion"))
        errors, signs = np.empty(len(y)), np.empty((len(y), 2))
        for fold in np.unique(folds):
            left = folds == fold
            own = _fit_blend(rule, Normal(parts.mean[~left], parts.sigma[~left]), targets.of(~left), caution)
            mean, signs[left], _ = _blend(rule, *own, Normal(parts.mean[left], parts.sigma[left]))
            errors[left] = y[left] - mean
        spread = fit_variance(signs, errors, groups, weights)
        return cls(
            rule,
            *_fit_blend(rule, parts, targets, caution),
            spread,
            errors / np.sqrt(variance(spread, signs)),
            weights if np.ptp(weights) else None,
            effective_groups(groups),
            float(np.sqrt(np.average(errors**2, weights=weights))),
        )

    def __call__(self, parts: Normal) -> tuple[Normal, Array]:
        """The fused prediction, and the weight that each modality got."""
        mean, signs, weights = _blend(self.rule, self.centre, self.blend, parts)
        return Normal(mean, np.sqrt(variance(self.spread, signs))), weights

    def reach(self, probability: float, *, symmetric: bool) -> float:
        """Sigmas from the mean to this quantile."""
        side, level = -1 if probability < 0.5 else 1, round(abs(2 * probability - 1), 12)
        level = conformal.corrected(level, self.groups)
        scores, share = (np.abs(self.scores), level) if symmetric else (side * self.scores, (1 + level) / 2)
        return side * conformal.quantile(scores, share, self.weights)
