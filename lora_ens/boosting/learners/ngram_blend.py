"""What exact wording adds to a text's predicted mean: a ridge regression on n-grams."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import nnls

from lora_ens.boosting.learner import Codes, Targets
from lora_ens.boosting.ridge import fit_folds
from lora_ens.confidence import Array
from lora_ens.data.tokenization.ngrams import Vocabulary

PENALTIES = np.logspace(-1, 1, 5)
MAX_NGRAMS = 100_000
GROUPS_A_PIECE, MAX_PIECES = 50, 6  # of the link


def _monotone_link(x: Array, targets: Targets) -> Array:
    """[2, knots]: the rising, piecewise linear function of least squared error."""
    pieces = min(len(np.unique(targets.groups)) // GROUPS_A_PIECE, MAX_PIECES)
    knots = np.unique(np.quantile(x, np.linspace(0, 1, pieces + 1)))
    ramps = ((x[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
    terms, roots = np.column_stack([np.ones(len(x)), -np.ones(len(x)), ramps]), np.sqrt(targets.weights)
    above, below, *rises = nnls(terms * roots[:, None], targets.y * roots)[0]
    return np.stack([knots, np.cumsum([above - below, *rises])])


class Blend(NamedTuple):
    """Of the members' mean and the regression's. A link then bends it, as a scale of ratings has an end."""

    vocabulary: Vocabulary
    coefficients: np.ndarray  # [folds, n-grams + 1], bias last
    shares: Array
    link: Array

    @classmethod
    def fit(cls, texts: Sequence[str], means: Array, targets: Targets, folds: Codes) -> Self | None:
        """`means` are held-out predictions. None where there are too few rows to learn from."""
        if len(np.unique(targets.groups)) < GROUPS_A_PIECE:
            return None
        vocabulary = Vocabulary.fit(rows := [[own] for own in texts], targets.groups, MAX_NGRAMS)
        if not len(vocabulary.buckets):
            return None
        ridge = fit_folds(vocabulary(rows), targets.y, targets.weights, folds, PENALTIES)
        both, roots = np.column_stack([means, targets.y - ridge.errors]), np.sqrt(targets.weights)
        shares = nnls(both * roots[:, None], targets.y * roots)[0]
        return cls(
            vocabulary, ridge.coefficients.astype(np.float32), shares, _monotone_link(both @ shares, targets)
        )

    def __call__(self, texts: Sequence[str], means: Array, folds: Codes | None = None) -> Array:
        """Given `folds`, each text gets only that fold's regression."""
        each = (
            self.vocabulary([[own] for own in texts]) @ self.coefficients[:, :-1].T + self.coefficients[:, -1]
        )
        own = each.mean(axis=1) if folds is None else each[np.arange(len(texts)), folds]
        return np.asarray(np.interp(np.column_stack([means, own]) @ self.shares, *self.link))
