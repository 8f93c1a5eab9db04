"""`UncertaintyBoostingRegressor`, the public face of the boosting half."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from lora_ens.boosting import inputs, storage
from lora_ens.boosting.catalogue import make_learner, reads_tables
from lora_ens.boosting.committee import Committee
from lora_ens.boosting.features import Scale, encode, fit_encoding, kind_of, size_of
from lora_ens.boosting.fitting import Plan, without_identifiers
from lora_ens.boosting.forecast import Forecast
from lora_ens.boosting.fusion import Rule
from lora_ens.boosting.stage import Boosting
from lora_ens.confidence import Array, selection
from lora_ens.data import model_hub
from lora_ens.data.row_values import weights_of
from lora_ens.errors import LoraEnsError, listed
from lora_ens.settings import require_number, require_one_of

PARTS = ("mean", "std", "weight")


class UncertaintyBoostingRegressor(RegressorMixin, BaseEstimator):
    """One learner a modality, boosted on what the others leave unexplained, fused with calibrated sigma.

    Args:
        modalities: Each modality's column names or positions, in training order. None: all columns as one.
        learners: For all modalities, or in a dict by modality: a name from `catalogue.LEARNERS`, a learner,
            or a scikit-learn regressor that takes `return_std`. Default: chosen by what the columns hold.
        boosting: auto fits residuals, and keeps that where held-out rows gain. Or what weights the next
            learner's rows: uncertainty, loss, both or none.
        fusion: learned, mean or inverse_sigma.
        groups: The column that says whose each row is. Unlike `fit`'s argument, it survives GridSearchCV.
        ignore: Columns to leave out.
        random_state: Seeds the learners and their splits.
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        modalities: Mapping[str, Any] | None = None,
        *,
        learners: Any = None,
        boosting: Boosting = "auto",
        fusion: Rule = "learned",
        groups: str | int | None = None,
        ignore: Sequence[str | int] | str | None = None,
        random_state: Any = None,
    ) -> None:
        self.modalities, self.learners, self.boosting, self.fusion = modalities, learners, boosting, fusion
        self.groups, self.ignore, self.random_state = groups, ignore, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """`y` may have a column a target. `groups`, values or a column's name, stay whole in inner splits."""
        require_one_of("boosting", self.boosting, get_args(Boosting))
        require_one_of("fusion", self.fusion, get_args(Rule))
        frame, groups = inputs.as_frame(X), self.groups if groups is None else groups
        weights = weights_of(sample_weight, len(frame))
        targets, codes = inputs.targets_of(y, weights), inputs.group_codes(groups, frame, weights)
        modalities, counted = (
            inputs.columns_of(frame, self.modalities, groups, self.ignore),
            frame[weights > 0],
        )
        wishes = (
            self.learners if isinstance(self.learners, Mapping) else dict.fromkeys(modalities, self.learners)
        )
        if unknown := [name for name in wishes if name not in modalities]:
            raise LoraEnsError(f"learners names {unknown[0]!r}, but the modalities are {listed(modalities)}.")
        learners = {
            name: make_learner(wishes.get(name), counted.iloc[:, own]) for name, own in modalities.items()
        }
        modalities = without_identifiers(modalities, learners, counted)
        seed = int(check_random_state(self.random_state).randint(2**31))
        plan = Plan(modalities, learners, self.boosting, self.fusion, seed)
        committees = {name: plan.fit(frame, name, own, weights, codes) for name, own in targets.items()}
        kinds = [kind_of(column) for _, column in counted.items()]
        numbers = {name: own for (name, own), kind in zip(counted.items(), kinds) if kind == "number"}
        numbers |= {name: own[weights > 0] for name, own in targets.items()}
        scales = {str(name): Scale(size_of(own)) for name, own in numbers.items()}
        return self._fitted(storage.Fitted(committees, list(frame.columns), kinds, scales))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean, or the mean and its calibrated sigma. Several targets add a last axis, here and below."""
        mean, sigma = self._each(X, lambda forecast: forecast.fused)
        return (mean, sigma) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[Array, Array]:
        """The low and high ends of conformal intervals that hold the target with probability `level`."""
        low, high = self._each(X, lambda forecast: forecast.interval(level))
        return low, high

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.05, 0.5, 0.95)) -> Array:
        """[rows, quantiles]."""
        return self._each(X, lambda forecast: np.column_stack(list(map(forecast.quantile, quantiles))))

    def predict_modalities(self, X: Any) -> pd.DataFrame:
        """Each modality's own mean and std, and the weight that it got: columns are (modality, quantity).

        With several targets they are (target, modality, quantity).
        """
        tables = {name: self._parts(own, X) for name, own in self._forecasts(X).items()}
        return pd.concat(tables, axis=1) if len(tables) > 1 else tables[inputs.TARGET]

    def assess(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """All about each row, from one pass: the columns that `lora-ens predict` writes."""
        forecasts, columns = self._forecasts(X), dict[str, Any]()
        for target, own in forecasts.items():
            values = zip(("prediction", "std", "low", "high"), (*own.fused, *own.interval(level)))
            columns |= {f"{target}_{name}" if len(forecasts) > 1 else name: column for name, column in values}
        if len(forecasts) == 1 and len(self.committee_.stages) > 1:
            columns |= {"_".join(name): column.to_numpy() for name, column in self._parts(own, X).items()}
        if self.committee_.bounds is not None:
            reasons = [next(filter(None, row), None) for row in zip(*(f.reasons for f in forecasts.values()))]
            columns["novelty"] = np.fmax.reduce([own.novelty for own in forecasts.values()])
            columns |= {
                "unfamiliar": np.array(list(map(bool, reasons))),
                "why_unfamiliar": np.array(reasons, object),
            }
        return pd.DataFrame(columns, X.index if isinstance(X, pd.DataFrame) else None)

    def forecast(self, X: Any, target: str | None = None) -> Forecast:
        """Of one target. Default: the first."""
        frame = self._aligned(X)
        return (self.committee_ if target is None else self.committees_[target]).forecast(frame)

    def _forecasts(self, X: Any) -> dict[str, Forecast]:
        """By target."""
        frame = self._aligned(X)
        return {name: committee.forecast(frame) for name, committee in self.committees_.items()}

    def importances(self) -> pd.Series:
        """The columns that are used, each with its share of the importance, the largest first."""
        shares = pd.Series(self.feature_importances_, self._names, name="importance").iloc[self._used]
        return shares.sort_values(ascending=False, kind="stable")

    @property
    def feature_importances_(self) -> Array:
        check_is_fitted(self)
        rises = np.zeros(self.n_features_in_)
        for committee in self.committees_.values():
            for stage, own in zip(committee.stages, committee.importances()):
                np.add.at(rises, stage.columns, own)
        return rises / (rises.sum() or 1)

    @property
    def committee_(self) -> Committee:
        """The first target's."""
        return next(iter(self.committees_.values()))

    def _each(self, X: Any, quantity: Callable[[Forecast], Any]) -> Array:
        found = [np.array(quantity(own)) for own in self._forecasts(X).values()]
        return np.stack(found, axis=-1) if len(found) > 1 else found[0]

    def _parts(self, forecast: Forecast, X: Any) -> pd.DataFrame:
        values = np.stack([*forecast.parts, forecast.weights], axis=2).reshape(len(forecast.weights), -1)
        columns = pd.MultiIndex.from_product([[stage.name for stage in self.committee_.stages], PARTS])
        return pd.DataFrame(values, X.index if isinstance(X, pd.DataFrame) else None, columns)

    def select(self, X: Any, k: int) -> list[int]:
        """The positions of up to k rows to label: spread over the table, and denser where models disagree."""
        require_number("k", k, 1, whole=True)
        frame = self._aligned(X)
        numbers = [index for index in self._used if self.kinds_[index] != "category"]
        texts = [index for index in self._used if self.kinds_[index] == "category"]
        views = [selection.near_texts(frame.iloc[:, index].map(str)) for index in texts]
        if numbers:
            views.append(
                selection.near_numbers(encode(fit_encoding(frame.iloc[:, numbers]), frame.iloc[:, numbers]))
            )
        stages = [stage for committee in self.committees_.values() for stage in committee.stages]
        doubt = np.sum([stage.disagreement(frame) ** 2 for stage in stages], axis=0)
        if not doubt.any():
            return selection.pick(self.committee_.forecast(frame).fused.sigma, k, views)
        table = frame.iloc[:, sorted({n for own in stages if reads_tables(own.learner) for n in own.columns})]
        centres = selection.representatives(encode(fit_encoding(table), table, bounded=True), doubt, k)
        doubt[centres] += 2 * doubt.max()  # the others follow, should any of these be near-duplicates
        return selection.pick(doubt, k, views)

    @property
    def _names(self) -> list[Any]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    @property
    def _used(self) -> list[int]:
        return sorted({index for stage in self.committee_.stages for index in stage.columns})

    def _aligned(self, X: Any) -> pd.DataFrame:
        """Columns as training had them. Named ones may come in any order; unused ones need not come."""
        check_is_fitted(self)
        frame = inputs.as_frame(X)
        if hasattr(self, "feature_names_in_") and inputs.is_named(frame.columns):
            used = set(self._used)
            places = [
                inputs.place_of(frame, name) if n in used else 0
                for n, name in enumerate(self.feature_names_in_)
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
        fitted = storage.Fitted(self.committees_, self._names, self.kinds_, self.scales_)
        storage.save(Path(path), self.get_params(deep=False), fitted)

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str]) -> Self:
        settings, fitted = storage.load(model_hub.local_folder(path))
        return cls(**settings)._fitted(fitted)

    def _fitted(self, fitted: storage.Fitted) -> Self:
        self.committees_, columns, self.kinds_, self.scales_ = fitted
        self.n_features_in_ = len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if inputs.is_named(columns):
            self.feature_names_in_ = np.array(columns, object)
        return self
