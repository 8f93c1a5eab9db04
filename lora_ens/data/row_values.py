"""Arguments of `fit` that have one value a row, such as its weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from lora_ens.errors import LoraEnsError, first_line


def as_numbers(name: str, values: Any, rows: int) -> np.ndarray:
    try:
        numbers = np.asarray(values).astype(float)
    except (ValueError, TypeError) as error:
        raise LoraEnsError(f"{name} must hold numbers: {first_line(error)}") from error
    require_length(name, numbers, rows)
    return numbers


def require_length(name: str, values: Sequence[Any] | np.ndarray, rows: int) -> None:
    if len(values) != rows:
        raise LoraEnsError(f"X has {rows} rows and {name} has {len(values)}. They need one value a row.")


def weights_of(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(rows)
    weights = as_numbers("sample_weight", column_or_1d(sample_weight), rows)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise LoraEnsError(f"The weight of row {bad[0] + 1} is {weights[bad[0]]}. It must be 0 or more.")
    if not weights.any():
        raise LoraEnsError("Every weight is zero. Give some rows more.")
    return weights
