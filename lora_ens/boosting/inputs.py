"""`fit`'s arguments, checked and brought into one form."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array, column_or_1d

from lora_ens.boosting.features import is_gap
from lora_ens.boosting.learner import Codes
from lora_ens.confidence import Array
from lora_ens.data.row_values import as_numbers, require_length
from lora_ens.data.tables.sheet import is_saved_index
from lora_ens.errors import LoraEnsError, listed

MAX_MODALITIES = MAX_TARGETS = 64
TARGET = ""  # the name of an only target


def is_named(columns: Any) -> bool:
    return all(isinstance(name, str) for name in columns)


def as_frame(table: Any) -> pd.DataFrame:
    """With rows numbered from 0, so that errors can name them."""
    if hasattr(table, "to_pandas"):
        table = table.to_pandas()
    elif isinstance(table, list) and table and isinstance(table[0], Mapping):
        table = pd.DataFrame(table)
    if not isinstance(table, pd.DataFrame):
        mixed = isinstance(table, list)  # NumPy would turn numbers beside strings into strings
        table = pd.DataFrame(check_array(table, dtype=object if mixed else None, ensure_all_finite=False))
    if not table.size:
        raise LoraEnsError(f"X is empty: it has {table.shape[0]} rows and {table.shape[1]} columns.")
    return table.reset_index(drop=True)


def place_of(frame: pd.DataFrame, column: Any) -> int:
    if column in frame.columns:
        if not isinstance(place := frame.columns.get_loc(column), int):
            raise LoraEnsError(f"X has two columns named {column!r}. Rename one.")
        return place
    if isinstance(column, int | np.integer) and 0 <= column < frame.shape[1]:
        return int(column)
    hint = "" if is_named(frame.columns) else " In a Pipeline, call set_output(transform='pandas')."
    raise LoraEnsError(f"X has no column {column!r}; it has {listed(frame.columns)}.{hint}")


def _places(frame: pd.DataFrame, columns: Any) -> list[int]:
    return [place_of(frame, own) for own in ([columns] if isinstance(columns, str | int) else columns)]


def columns_of(frame: pd.DataFrame, modalities: Any, groups: Any, ignore: Any) -> dict[str, list[int]]:
    """Each modality's columns, by position."""
    left_out = _places(frame, () if ignore is None else ignore)
    if modalities is None:
        left_out += _places(frame, groups) if isinstance(groups, str | int) else []
        columns = {"all": [n for n, name in enumerate(frame.columns) if not is_saved_index(name)]}
    elif isinstance(modalities, Mapping) and 0 < len(modalities) <= MAX_MODALITIES:
        columns = {str(name): _places(frame, own) for name, own in modalities.items()}
    else:
        raise LoraEnsError(f"modalities must be a dict of 1 to {MAX_MODALITIES} names and their columns.")
    columns = {name: [n for n in own if n not in left_out] for name, own in columns.items()}
    if empty := [name for name, own in columns.items() if not own]:
        raise LoraEnsError(f"Modality {empty[0]!r} has no columns.")
    return columns


def targets_of(y: Any, weights: Array) -> dict[str, Array]:
    """By name. One of several may be NaN in a row, and any may be in a row of weight 0."""
    if y is None:
        raise LoraEnsError("fit requires y to be passed, but the target y is None.")
    table = np.asarray(y.to_numpy(na_value=np.nan) if isinstance(y, pd.DataFrame) else y)
    if table.ndim == 2 and table.shape[1] > 1:
        names = list(map(str, getattr(y, "columns", range(table.shape[1]))))
        if len(set(names)) < len(names) or len(names) > MAX_TARGETS:
            raise LoraEnsError(f"y may have up to {MAX_TARGETS} columns, each with a name of its own.")
    else:
        names, table = [TARGET], column_or_1d(y, warn=True)[:, None]
    numbers = as_numbers("y", table, len(weights))
    if len(bad := np.flatnonzero((np.isinf(numbers).any(axis=1) | np.isnan(numbers).all(axis=1)) * weights)):
        raise LoraEnsError(f"y is NaN or infinity in row {bad[0] + 1}. Leave rows without a target out.")
    if (count := int(np.isfinite(numbers[weights > 0]).sum(axis=0).min())) < 2:
        raise LoraEnsError(
            f"X has {count} sample{'s' * (count != 1)} with a target. Fitting needs two or more, "
            "and useful intervals about twenty."
        )
    return dict(zip(names, numbers.T))


def group_codes(groups: Any, frame: pd.DataFrame, weights: Array) -> Codes | None:
    if groups is None:
        return None
    values = frame.iloc[:, place_of(frame, groups)] if isinstance(groups, str | int) else column_or_1d(groups)
    require_length("groups", values, len(frame))
    if blank := [row for row, value in enumerate(values) if is_gap(value) and weights[row]]:
        raise LoraEnsError(f"Row {blank[0] + 1} has no group. Give it one, or leave it out.")
    return pd.factorize(values)[0]
