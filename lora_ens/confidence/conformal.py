"""The quantile of held-out scores that a new one stays under with a given probability."""

import numpy as np

from lora_ens.confidence import Array


def corrected(level: float, groups: float) -> float:
    """The usual conformal correction. It counts groups, not rows."""
    return min(1, level * (1 + 1 / groups))


def quantile(scores: Array, share: float, weights: Array | None = None) -> float:
    return float(np.quantile(scores, share, method="inverted_cdf", weights=weights))
