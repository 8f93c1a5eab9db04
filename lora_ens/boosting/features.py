"""From columns of numbers, dates, categories and gaps to a matrix of finite numbers."""

import unicodedata
from collections import Counter
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import infer_dtype, is_numeric_dtype
from sklearn.decomposition import PCA

from lora_ens.boosting.learner import State
from lora_ens.confidence import Array
from lora_ens.errors import LoraEnsError, first_line

MAX_CATEGORIES = 64  # the commonest get a column each; the rest count as none of those
MAX_STANDARD_SCORE = 10
_NUMBERS = {"floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"}
_DATES = {"datetime64", "datetime", "date"}


class Scale(NamedTuple):
    """How training had a column of numbers, so that a file which spells it otherwise is read alike."""

    size: float
    percent: bool = False  # it was written with percent signs, and read as fractions


def size_of(numbers: Any) -> float:
    """The mean absolute value of those that are neither zero nor missing."""
    values = np.abs(np.asarray(pd.to_numeric(numbers, errors="coerce"), float))
    return float(values[values > 0].mean()) if (values > 0).any() else 0.0


def is_gap(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return not len(cell) if isinstance(cell, list | tuple | np.ndarray) else pd.isna(cell) is True


def gaps(frame: pd.DataFrame) -> NDArray[np.bool_]:
    """[rows, columns]: where a value is missing or blank."""
    found = frame.isna().to_numpy(copy=True)
    for index, dtype in enumerate(frame.dtypes):
        if not is_numeric_dtype(dtype):
            found[:, index] |= np.array([is_gap(cell) for cell in frame.iloc[:, index]], bool)
    return found


def kind_of(column: pd.Series) -> str:
    """number, date or category."""
    if is_numeric_dtype(column.dtype):
        return "number"
    if column.dtype == object or isinstance(column.dtype, pd.StringDtype):
        column = column[[not is_gap(cell) for cell in column]].astype(object)
    inferred = infer_dtype(column)
    return "number" if inferred in _NUMBERS else "date" if inferred in _DATES else "category"


def label(cell: Any) -> str:
    """One spelling for 1, 1.0 and "1", and for "Male" and "male "."""
    whole = isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer()
    text = "" if is_gap(cell) else str(int(float(cell)) if whole else cell)
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


def numbers_of(frame: pd.DataFrame, kinds: list[str]) -> Array:
    """Dates become days, and gaps NaN."""
    values = np.full(frame.shape, np.nan)
    plain = np.array([is_numeric_dtype(dtype) for dtype in frame.dtypes], bool)
    values[:, plain] = frame.iloc[:, plain].to_numpy(float, na_value=np.nan)
    for index in np.flatnonzero(~plain):
        column = frame.iloc[:, index].astype(object)
        known = np.array([not is_gap(cell) for cell in column], bool)
        try:
            if kinds[index] == "date":
                dates = pd.to_datetime(column[known], utc=True, format="ISO8601")
                values[known, index] = (dates - pd.Timestamp("2000", tz="UTC")) / pd.Timedelta(days=1)
            else:
                values[known, index] = column[known].astype(float)
        except (ValueError, TypeError) as error:
            raise LoraEnsError(
                f"Column {column.name!r} held a {kinds[index]} in each training row, "
                f"but holds something else here: {first_line(error)}"
            ) from error
    if len(infinite := np.argwhere(np.isinf(values))):
        row, index = infinite[0]
        raise LoraEnsError(f"Column {frame.columns[index]!r} holds infinity in row {frame.index[row] + 1}.")
    return values


def _matrix(encoding: State, frame: pd.DataFrame) -> Array:
    numeric = [index for index, kind in enumerate(encoding["kinds"]) if kind != "category"]
    numbers = numbers_of(frame.iloc[:, numeric], [encoding["kinds"][index] for index in numeric])
    missing = np.isnan(numbers)
    if "medians" not in encoding:
        encoding["medians"] = np.nanmedian(np.where(missing.all(axis=0), 0, numbers), axis=0)
        encoding["gapped"] = missing.any(axis=0)
    parts = [np.where(missing, encoding["medians"], numbers), missing[:, encoding["gapped"]]]
    for index, levels in encoding["categories"]:
        places = {label(level): place for place, level in reversed(list(enumerate(levels)))}
        codes = np.array([places.get(label(cell), -1) for cell in frame.iloc[:, index]], int)
        parts.append(codes[:, None] == np.arange(len(levels)))
    return np.hstack(parts, dtype=float)


def fit_encoding(frame: pd.DataFrame, components: int | None = None) -> State:
    """A gap becomes the median and a flag. Columns are standardised, then reduced to `components` by PCA."""
    kinds = [kind_of(frame.iloc[:, index]) for index in range(frame.shape[1])]
    categories = [
        [index, [level for level, _ in Counter(map(label, frame.iloc[:, index])).most_common(MAX_CATEGORIES)]]
        for index, kind in enumerate(kinds)
        if kind == "category"
    ]
    encoding: State = {"kinds": kinds, "categories": categories}
    matrix = _matrix(encoding, frame)
    centre, spread = matrix.mean(axis=0), np.where(np.ptp(matrix, axis=0), matrix.std(axis=0), np.inf)
    encoding |= {"centre": centre, "spread": spread}
    if components and components < matrix.shape[1] and np.isfinite(spread).any():
        pca = PCA(min(components, len(matrix) - 1), random_state=0).fit((matrix - centre) / spread)
        encoding["projection"] = pca.components_.T / np.sqrt(pca.explained_variance_.mean())
    return encoding


def encode(encoding: State, frame: pd.DataFrame, *, bounded: bool = False) -> Array:
    """`bounded` keeps a wild value from carrying a network far outside what it was trained on."""
    matrix = (_matrix(encoding, frame) - encoding["centre"]) / encoding["spread"]
    if bounded:
        matrix = matrix.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
    return matrix @ encoding["projection"] if "projection" in encoding else matrix
