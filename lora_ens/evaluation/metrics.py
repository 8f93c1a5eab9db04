"""How well a score tells right answers from wrong ones.

Tied scores are averaged over, so nothing depends on the order of rows. Each metric takes `counts`,
[resamples, rows], saying how often each row is drawn, and gives one value a resample. Without it, one value.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lora_ens.confidence import Array
from lora_ens.data import stream

RESAMPLES = 1000
BINS = 10


class Estimate(NamedTuple):
    """A value with its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> "Estimate":
        """From a metric under `resamples`. Subtract two such arrays first for a paired interval."""
        defined = values[np.isfinite(values)]
        low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (np.nan, np.nan)
        return cls(float(values[0]), float(np.minimum(low, values[0])), float(np.maximum(high, values[0])))


def resamples(groups: Sequence[str]) -> Array:
    """Counts for the rows as they are, followed by bootstrap draws of whole groups."""
    names, group_of_row = np.unique(groups, return_inverse=True)
    draws = stream("bootstrap").multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
    return np.vstack([np.ones(len(names)), draws])[:, group_of_row]


def _counts(values: ArrayLike, counts: Array | None) -> Array:
    return np.ones(np.shape(values)) if counts is None else counts


def _ratio(above: Array, below: Array) -> Array:
    """NaN where it is undefined."""
    return above / np.where(np.abs(below) > 1e-12, below, np.nan)


def _by_score(score: ArrayLike, counts: Array | None, *values: ArrayLike) -> list[Array]:
    """For each distinct score, highest first: its number of rows, then their sum of each of `values`."""
    descending = -np.asarray(score, float)
    order = np.argsort(descending)
    starts = np.unique(descending[order], return_index=True)[1]
    drawn = _counts(score, counts)[..., order]
    columns = [drawn, *(drawn * np.asarray(value, float)[order] for value in values)]
    return [np.add.reduceat(column, starts, axis=-1) for column in columns]


def mean(values: ArrayLike, counts: Array | None = None) -> Array:
    counts = _counts(values, counts)
    return _ratio(counts @ np.asarray(values, float), counts.sum(axis=-1))


def auroc(score: ArrayLike, positive: ArrayLike, counts: Array | None = None) -> Array:
    """The chance that a positive row scores above a negative one."""
    rows, positives = _by_score(score, counts, positive)
    negatives = rows - positives
    outranked = (negatives * (positives.cumsum(axis=-1) - positives / 2)).sum(axis=-1)
    return _ratio(outranked, positives.sum(axis=-1) * negatives.sum(axis=-1))


def risk_coverage(score: ArrayLike, right: ArrayLike) -> Array:
    """The error rate among the 1, 2, ... most trusted answers."""
    rows, hits = _by_score(score, None, right)
    errors = np.repeat(1 - hits / rows, rows.astype(int))
    return errors.cumsum() / np.arange(1, len(errors) + 1)


def aurc(score: ArrayLike, right: ArrayLike, counts: Array | None = None) -> Array:
    """The mean of `risk_coverage`; lower is better. Within a tie, the sum has a closed form."""
    rows, hits = _by_score(score, counts, right)
    errors, taken = rows - hits, rows.cumsum(axis=-1).astype(int)
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, taken.max() + 1))])
    before = taken - rows.astype(int)
    excess = errors.cumsum(axis=-1) - errors - before * errors / rows.clip(min=1)
    return (errors + excess * (harmonic[taken] - harmonic[before])).sum(axis=-1) / taken[..., -1]


def prr(score: ArrayLike, right: ArrayLike, counts: Array | None = None) -> Array:
    """Prediction rejection ratio: 0 for a random order, 1 for a perfect one."""
    random = 1 - mean(right, counts)
    return _ratio(random - aurc(score, right, counts), random - aurc(right, right, counts))


def reliability(confidence: ArrayLike, right: ArrayLike, counts: Array | None = None) -> tuple[Array, Array]:
    """Mean confidence and accuracy in bins of equal mass. A tie that spans an edge is shared out."""
    rows, stated, hits = _by_score(confidence, counts, confidence, right)
    before, size = rows.cumsum(axis=-1) - rows, rows.sum(axis=-1, keepdims=True) / BINS
    totals = []
    for edge in range(BINS + 1):
        share = ((edge * size - before) / rows.clip(min=1)).clip(0, 1)
        totals.append([(share * stated).sum(axis=-1), (share * hits).sum(axis=-1)])
    stated, hits = np.moveaxis(np.diff(totals, axis=0), 0, -1) / size
    return stated, hits


def ece(confidence: ArrayLike, right: ArrayLike, counts: Array | None = None) -> Array:
    stated, accuracy = reliability(confidence, right, counts)
    return np.abs(stated - accuracy).mean(axis=-1)


def centred_ece(confidence: ArrayLike, right: ArrayLike, counts: Array) -> Array:
    """Under `resamples`. Resampling adds noise to every bin, and so to ECE; that bias is taken off."""
    values = ece(confidence, right, counts)
    values[1:] -= values[1:].mean() - values[0]
    return values.clip(min=0)


def brier(confidence: ArrayLike, right: ArrayLike, counts: Array | None = None) -> Array:
    return mean((np.asarray(confidence, float) - np.asarray(right, float)) ** 2, counts)
