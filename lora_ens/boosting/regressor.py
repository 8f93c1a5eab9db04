"""`UncertaintyBoostingRegressor`, the public face of the boosting half."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from lora_ens.boosting import storage
from lora_ens.boosting.catalogue import TABLE_LEARNERS, make_learner, name_of
from lora_ens.boosting.committee import Committee, Forecast
from lora_ens.boosting.features import Scale, encode, fit_encoding, is_gap, is_identifier, kind_of, size_of
from lora_ens.boosting.fusion import Rule
from lora_ens.boosting.learner import Codes, Learner, Targets
from lora_ens.boosting.stage import Boosting, Stage
from lora_ens.confidence import Array, selection
from lora_ens.data import model_hub, stream
from lora_ens.data.tables.sheet import is_saved_index
from lora_ens.errors import LoraEnsError, first_line, listed
from lora_ens.settings import require_number, require_one_of

logger = logging.getLogger(__name__)

FEW_GROUPS = 50
MAX_MODALITIES = 64
TARGET = ""  # its name among the scales


class UncertaintyBoostingRegressor(RegressorMixin, BaseEstimator):
    """One learner a modality, each weighting rows by how the one before fared, fused with calibrated sigma.

    Args:
        modalities: Each modality's column names or positions, in training order. None: all columns as one.
        learners: For all modalities, or in a dict by modality: a name from `catalogue.LEARNERS`, a learner,
            or a scikit-learn regressor that takes `return_std`. Default: chosen by what the columns hold.
        boosting: What weights the next learner's rows: uncertainty, loss, both or none.
        fusion: learned, mean or inverse_sigma.
        groups: The column that says whose each row is. Unlike `fit`'s argument, it survives GridSearchCV.
        random_state: Seeds the learners and their splits.
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        modalities: Mapping[str, Any] | None = None,
        *,
        learners: Any = None,
        boosting: Boosting = "uncertainty",
        fusion: Rule = "learned",
        groups: str | int | None = None,
        random_state: Any = None,
    ) -> None:
        self.modalities, self.learners, self.boosting, self.fusion = modalities, learners, boosting, fusion
        self.groups, self.random_state = groups, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """`groups`, values or a column's name, keeps each group on one side of every inner split."""
        require_one_of("boosting", self.boosting, get_args(Boosting))
        require_one_of("fusion", self.fusion, get_args(Rule))
        frame = _frame(X)
        target = _target(y, len(frame))
        groups = self.groups if groups is None else groups
        codes = _group_codes(groups, frame)
        modalities = self._columns(frame, groups if isinstance(groups, str | int) else None)
        wishes = (
            self.learners if isinstance(self.learners, Mapping) else dict.fromkeys(modalities, self.learners)
        )
        if unknown := [name for name in wishes if name not in modalities]:
            raise LoraEnsError(f"learners names {unknown[0]!r}, but the modalities are {listed(modalities)}.")
        learners = {
            name: make_learner(wishes.get(name), frame.iloc[:, own]) for name, own in modalities.items()
        }
        modalities = _without_identifiers(modalities, learners, frame)

        centre, scale = float(target.mean()), float(target.std() if np.ptp(target) else abs(target[0]) or 1)
        targets = Targets((target - centre) / scale, np.ones(len(frame)), codes)
        seed = int(check_random_state(self.random_state).randint(2**31))
        stages = []
        for name, columns in modalities.items():
            stages.append(Stage.fit(name, columns, learners[name], frame, targets, stream(seed, name)))
            targets = targets._replace(weights=stages[-1].row_weights(self.boosting, targets.y))
        committee = Committee(stages, self.fusion, targets.y, codes, centre, scale)
        if groups is not None and (count := codes.max() + 1) < FEW_GROUPS:
            logger.warning("With only %d groups, the intervals' coverage is approximate.", count)
        kinds = [
            "number" if dtype.kind in "biuf" else kind_of(frame.iloc[:, n])
            for n, dtype in enumerate(frame.dtypes)
        ]
        numbers = {name: own for (name, own), kind in zip(frame.items(), kinds) if kind == "number"}
        scales = {str(name): Scale(size_of(own)) for name, own in (numbers | {TARGET: target}).items()}
        return self._fitted(committee, list(frame.columns), kinds, scales)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean, or the mean and its calibrated sigma."""
        fused = self.forecast(X).fused
        return tuple(fused) if return_std else fused.mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[Array, Array]:
        """The low and high ends of conformal intervals that hold the target with probability `level`."""
        return self.interval_of(self.forecast(X), level)

    @staticmethod
    def interval_of(forecast: Forecast, level: float) -> tuple[Array, Array]:
        require_number("level", level, 0.001, 0.9999)
        if (groups := min(fusion.groups for _, fusion in forecast.fusions)) < level / (1 - level) - 1e-6:
            logger.warning(
                "%.0f rows or groups are too few for level %s: coverage may be lower.", groups, level
            )
        return forecast.interval(level)

    def predict_modalities(self, X: Any) -> pd.DataFrame:
        """Each modality's own mean and std, and the weight that it got: columns are (modality, quantity)."""
        forecast = self.forecast(X)
        values = np.stack([*forecast.parts, forecast.weights], axis=2).reshape(len(forecast.weights), -1)
        names = [stage.name for stage in self.committee_.stages]
        columns = pd.MultiIndex.from_product([names, ["mean", "std", "weight"]])
        return pd.DataFrame(values, X.index if isinstance(X, pd.DataFrame) else None, columns)

    def forecast(self, X: Any) -> Forecast:
        """All that the three `predict` methods give, from one pass through the learners."""
        frame = self._aligned(X)
        return self.committee_.forecast(frame)

    def select(self, X: Any, k: int) -> list[int]:
        """The positions of up to k rows most worth labelling: the most uncertain, without near-duplicates."""
        frame = self._aligned(X)
        numbers = [index for index in self._used if self.kinds_[index] != "category"]
        texts = [index for index in self._used if self.kinds_[index] == "category"]
        views = [selection.near_texts(frame.iloc[:, index].map(str)) for index in texts]
        if numbers:
            views.append(
                selection.near_numbers(encode(fit_encoding(frame.iloc[:, numbers]), frame.iloc[:, numbers]))
            )
        return selection.pick(self.committee_.forecast(frame).fused.sigma, k, views)

    @property
    def _used(self) -> list[int]:
        return sorted({index for stage in self.committee_.stages for index in stage.columns})

    def _aligned(self, X: Any) -> pd.DataFrame:
        """Columns as training had them. Named ones may come in any order; unused ones need not come."""
        check_is_fitted(self)
        frame = _frame(X)
        if hasattr(self, "feature_names_in_") and _is_named(frame.columns):
            used = set(self._used)
            places = [
                _place(frame, name) if n in used else 0 for n, name in enumerate(self.feature_names_in_)
            ]
            frame = frame.iloc[:, places]
        elif frame.shape[1] != self.n_features_in_:
            raise LoraEnsError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return frame

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Write `boosting.safetensors` in this folder. Nothing in it is a pickle."""
        check_is_fitted(self)
        columns = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        storage.save(
            Path(path), self.get_params(deep=False), self.committee_, columns, self.kinds_, self.scales_
        )

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str]) -> Self:
        settings, committee, columns, kinds, scales = storage.load(model_hub.local_folder(path))
        return cls(**settings)._fitted(committee, columns, kinds, scales)

    def _fitted(
        self, committee: Committee, columns: Sequence[Any], kinds: list[str], scales: dict[str, Scale]
    ) -> Self:
        self.scales_ = scales
        self.committee_, self.n_features_in_, self.kinds_ = committee, len(columns), kinds
        self.__dict__.pop("feature_names_in_", None)
        if _is_named(columns):
            self.feature_names_in_ = np.array(columns, object)
        return self

    def _columns(self, frame: pd.DataFrame, group: str | int | None) -> dict[str, list[int]]:
        named = self.modalities
        if named is None:
            left_out = None if group is None else _place(frame, group)
            return {
                "all": [
                    n for n, name in enumerate(frame.columns) if n != left_out and not is_saved_index(name)
                ]
            }
        if not (isinstance(named, Mapping) and 0 < len(named) <= MAX_MODALITIES):
            raise LoraEnsError(f"modalities must be a dict of 1 to {MAX_MODALITIES} names and their columns.")
        columns = {
            str(name): [_place(frame, column) for column in ([own] if isinstance(own, str | int) else own)]
            for name, own in named.items()
        }
        if empty := [name for name, own in columns.items() if not own]:
            raise LoraEnsError(f"Modality {empty[0]!r} has no columns.")
        return columns


def _without_identifiers(
    modalities: dict[str, list[int]], learners: Mapping[str, Learner], frame: pd.DataFrame
) -> dict[str, list[int]]:
    kept: dict[str, list[int]] = {}
    names: dict[int, Any] = {}
    for name, columns in modalities.items():
        tabular = name_of(learners[name]) in TABLE_LEARNERS
        found = {n: frame.columns[n] for n in columns if tabular and is_identifier(frame.iloc[:, n])}
        kept[name] = [n for n in columns if n not in found]
        names |= found
    if not any(kept.values()):
        raise LoraEnsError(
            f"There is nothing to learn from: {listed(frame.columns)} only tell rows apart. "
            "If one holds text, give it the learner text."
        )
    if names:
        logger.warning(
            "Leaving out %s: values that hardly repeat only tell rows apart.", listed(names.values())
        )
    return {name: columns for name, columns in kept.items() if columns}


def _is_named(columns: Any) -> bool:
    return all(isinstance(name, str) for name in columns)


def _frame(table: Any) -> pd.DataFrame:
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


def _place(frame: pd.DataFrame, column: Any) -> int:
    if column in frame.columns:
        if not isinstance(place := frame.columns.get_loc(column), int):
            raise LoraEnsError(f"X has two columns named {column!r}. Rename one.")
        return place
    if isinstance(column, int | np.integer) and 0 <= column < frame.shape[1]:
        return int(column)
    hint = "" if _is_named(frame.columns) else " In a Pipeline, call set_output(transform='pandas')."
    raise LoraEnsError(f"X has no column {column!r}; it has {listed(frame.columns)}.{hint}")


def _target(y: Any, rows: int) -> Array:
    if y is None:
        raise LoraEnsError("fit requires y to be passed, but the target y is None.")
    column = column_or_1d(y, warn=True)
    try:
        target = column.astype(float)
    except (ValueError, TypeError) as error:
        raise LoraEnsError(f"y must hold numbers: {first_line(error)}") from error
    if len(target) != rows:
        raise LoraEnsError(f"X has {rows} rows and y has {len(target)}. They need one value a row.")
    if len(bad := np.flatnonzero(~np.isfinite(target))):
        raise LoraEnsError(f"y is NaN or infinity in row {bad[0] + 1}. Leave rows without a target out.")
    if rows < 2:
        raise LoraEnsError("X has 1 sample. Fitting needs two or more, and useful intervals about twenty.")
    return target


def _group_codes(groups: Any, frame: pd.DataFrame) -> Codes:
    if groups is None:
        return np.arange(len(frame))
    values = frame.iloc[:, _place(frame, groups)] if isinstance(groups, str | int) else column_or_1d(groups)
    if len(values) != len(frame):
        raise LoraEnsError(
            f"X has {len(frame)} rows and groups has {len(values)}. They need one value a row."
        )
    if blank := [row for row, value in enumerate(values, 1) if is_gap(value)]:
        raise LoraEnsError(f"Row {blank[0]} has no group. Give it one, or leave it out.")
    return pd.factorize(values)[0]
