"""How good a normal prediction is. Each gives one value a row; take the mean, or `metrics.mean`."""

import numpy as np
from scipy.stats import norm

from lora_ens.confidence import Array


def nll(y: Array, mean: Array, sigma: Array) -> Array:
    return -norm.logpdf(y, mean, sigma)


def crps(y: Array, mean: Array, sigma: Array) -> Array:
    """The continuous ranked probability score, in the target's units."""
    z = (y - mean) / sigma
    return sigma * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / np.sqrt(np.pi))


def within(y: Array, mean: Array, sigma: Array, sigmas: float) -> Array:
    """Its mean is the prediction interval coverage probability (PICP)."""
    return (np.abs(y - mean) <= sigmas * sigma).astype(float)


def entropy(sigma: Array) -> Array:
    return norm.entropy(scale=sigma)


def calibration_curve(y: Array, mean: Array, sigma: Array, levels: Array) -> Array:
    """The share of rows inside the central interval of each level."""
    return np.array([within(y, mean, sigma, norm.ppf((1 + level) / 2)).mean() for level in levels])
