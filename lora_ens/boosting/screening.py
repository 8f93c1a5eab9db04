"""What in a training table would mislead a fit: identifiers, copies of rows, and wild targets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype
from sklearn.neighbors import NearestNeighbors

from lora_ens.boosting.features import encode, fit_encoding, kind_of, label
from lora_ens.boosting.learner import Codes
from lora_ens.confidence import Array

MIN_IDENTIFIERS = 6
MAX_RARE_CATEGORIES = 20  # more, with fewer than two rows each, are identifiers although some repeat
MIN_ROWS = 20  # to tell a serial number or a wild target from chance
CODE_WORDS = {"id", "idx", "key", "serial", "code", "subject", "patient", "participant", "#"}
TIME_WORDS = {"t", "time", "step", "period", "year", "month", "week", "day", "hour", "minute", "date", "age"}
COPY_CHANCE = 0.05  # identical rows are copies if independent columns would give fewer of them
WILD_SHARE, WILD_RATIO, WILD_TAILS, TAIL_ROWS = 0.02, 3.0, 6.0, 15


def _words(name: Any) -> set[str]:
    return {
        word.lower().removesuffix("s") for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#", str(name))
    }


def _whole_numbers(column: pd.Series) -> Array:
    """Its values; none unless all are whole numbers."""
    if kind_of(column) != "number":
        return np.zeros(0)
    values = pd.to_numeric(column, errors="coerce").dropna().to_numpy(float)
    return values if np.isfinite(values).all() and (values == values.round()).all() else np.zeros(0)


def is_code(column: pd.Series) -> bool:
    """Numbers that name something, such as a patient, and have no order."""
    return bool(_words(column.name) & CODE_WORDS) and len(_whole_numbers(column)) > 0


def is_label(column: pd.Series) -> bool:
    """Categories that hardly repeat, such as people's names. They teach nothing, and would be stored."""
    if is_numeric_dtype(column.dtype) or kind_of(column) != "category":
        return False
    counts = Counter(filter(None, map(label, column)))
    distinct, rows = len(counts), counts.total()
    return MIN_IDENTIFIERS <= distinct == rows or distinct > max(MAX_RARE_CATEGORIES, rows / 2)


def is_serial(column: pd.Series, alone: bool) -> bool:
    """Distinct whole numbers that are named as identifiers, or that count the rows.

    A count is kept if it is named as a time, or is `alone` in its modality.
    """
    values = _whole_numbers(column)
    if len(values) < MIN_ROWS or len(np.unique(values)) < 0.98 * len(values):
        return False
    counts = np.ptp(values) < 2 * len(values) or np.median(np.diff(np.sort(values))) == 1
    return is_code(column) or bool(counts and not alone and not _words(column.name) & TIME_WORDS)


def _text(cell: Any) -> str:
    return label(cell.tolist() if isinstance(cell, np.ndarray) else cell)  # printing would shorten an array


def _ranks(column: pd.Series) -> Codes:
    """Equal where cells are."""
    if column.dtype.kind not in "biufM":
        column = column.astype(object).map(_text)
    return pd.factorize(column, sort=True, use_na_sentinel=False)[0]


def _columns(frame: pd.DataFrame, targets: Iterable[Array]) -> Iterator[Codes]:
    yield from (_ranks(frame.iloc[:, n]) for n in range(frame.shape[1]))
    yield from (_ranks(pd.Series(own)) for own in targets)


def row_ranks(frame: pd.DataFrame, targets: Iterable[Array]) -> Codes:
    """Each row's place in sorted order. Identical rows share one."""
    ranks = np.zeros(len(frame), np.intp)
    for own in _columns(frame, targets):
        ranks = pd.factorize(ranks * len(frame) + own, sort=True)[0]
        if ranks.max() + 1 == len(frame):
            break
    return ranks


def without_copies(frame: pd.DataFrame, y: Array, weights: Array, closed: bool) -> tuple[Codes, Array]:
    """The rows to keep, sorted so that their order in the file is of no account, with their copies' weights.

    Rows that agree by chance, as ratings by category do, are no copies. Nor are any in a `closed` table:
    one of categories alone, whose new rows repeat old ones.
    """
    ranks = row_ranks(frame, [y])
    _, first, counts = np.unique(ranks, return_index=True, return_counts=True)
    stands_for = np.arange(len(y))
    if counts.max() > 1 and not closed:
        chance = sum(np.log(np.bincount(own)[own] / len(y)) for own in _columns(frame, [y]))
        stands_for = np.where(chance < np.log(COPY_CHANCE / len(y)), first[ranks], stands_for)
    kept = np.unique(stands_for)
    kept = kept[np.argsort(ranks[kept], kind="stable")]
    return kept, np.bincount(stands_for, weights)[kept].astype(float)


def wild_targets(y: Array, table: pd.DataFrame) -> NDArray[np.bool_]:
    """A few targets past a gap far wider than the spacing of the tail, unless their rows are alike.

    The spacing is Hill's estimate, so that a heavy tail of prices or claims is not taken for mistakes.
    """
    wild, distances = np.zeros(len(y), bool), np.abs(y - np.median(y))
    order = np.argsort(-distances)
    logs = np.log(distances[order][: np.count_nonzero(distances)])
    for count in range(min(max(1, int(WILD_SHARE * len(y))), len(logs) - MIN_ROWS // 2, 1000), 0, -1):
        tail = logs[count : count + min(TAIL_ROWS, len(logs) // 3) + 1]
        if logs[count - 1] - tail[0] > max(np.log(WILD_RATIO), WILD_TAILS * np.mean(tail - tail[-1])):
            wild[order[:count]] = True
            break
    if wild.sum() > 1 and table.shape[1]:
        x = encode(fit_encoding(table), table)
        x = x * np.abs(x[wild].mean(axis=0))  # along the columns that set them apart
        nearest = NearestNeighbors(n_neighbors=2, algorithm="brute").fit(x).kneighbors(x[wild])[1]
        return wild & (wild[nearest].all(axis=1).mean() < 0.5)
    return wild
