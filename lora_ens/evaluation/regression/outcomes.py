"""What each method predicted for one split's test rows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm

from lora_ens.boosting.committee import Committee
from lora_ens.boosting.forecast import Forecast
from lora_ens.boosting.inputs import TARGET
from lora_ens.boosting.learner import Normal
from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
from lora_ens.boosting.shift.shifts import Shift
from lora_ens.confidence import Array

LEVEL = 0.9


class Method:
    MEAN, UNBOOSTED, DEFAULT = "Training mean", "Unboosted mean", "lora-ens default"
    VANILLA, UA, UA_WEIGHTED = "Vanilla ensemble", "UA ensemble", "UA ensemble (weighted)"
    FUSED = "Unboosted, learned fusion"


METHODS = {  # boosting, fusion
    Method.UNBOOSTED: ("none", "mean"),
    Method.VANILLA: ("loss", "mean"),
    Method.UA: ("uncertainty", "mean"),
    Method.UA_WEIGHTED: ("uncertainty", "inverse_sigma"),
    "UA ensemble, learned fusion": ("uncertainty", "learned"),
    Method.FUSED: ("none", "learned"),
    Method.DEFAULT: ("auto", "learned"),
}


class Split(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame
    target: str
    group: str | None  # the column of groups, if they are kept apart
    seed: int

    @property
    def y(self) -> Array:
        return self.train[self.target].to_numpy(float)

    def outcome(self, fused: Normal, interval: tuple[Array, Array] | None = None, **rest: Any) -> "Outcome":
        """With no interval given, that of the normal distribution."""
        reach = norm.ppf((1 + LEVEL) / 2) * fused.sigma
        units = np.asarray(self.test[self.group] if self.group else self.test.index).astype(str)
        low, high = interval or (fused.mean - reach, fused.mean + reach)
        return Outcome(self.test[self.target].to_numpy(float), units, *fused, low, high, **rest)

    def of_forecast(
        self, forecast: Forecast, names: Sequence[str] = (), seconds: float | None = None
    ) -> "Outcome":
        sigmas = dict(zip(names, forecast.parts.sigma.T))
        return self.outcome(forecast.fused, forecast.interval(LEVEL), sigmas=sigmas, seconds=seconds)

    def training_mean(self) -> "Outcome":
        return self.outcome(Normal(*np.outer([self.y.mean(), self.y.std()], np.ones(len(self.test)))))

    def fitted(self, modalities: Mapping[str, Any] | None, **settings: Any) -> UncertaintyBoostingRegressor:
        model = UncertaintyBoostingRegressor(
            modalities, groups=self.group, random_state=self.seed, **settings
        )
        return model.fit(self.train.drop(columns=self.target), self.y)


@dataclass(frozen=True)
class Outcome:
    y: Array
    units: np.ndarray  # what the bootstrap draws: rows, or groups
    mean: Array
    sigma: Array
    low: Array
    high: Array
    sigmas: dict[str, Array] = field(default_factory=dict)  # each modality's own
    seconds: float | None = None  # to fit

    @classmethod
    def pooled(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        names = ("y", "units", "mean", "sigma", "low", "high")
        arrays: Any = {name: np.concatenate([getattr(own, name) for own in outcomes]) for name in names}
        sigmas = {name: np.concatenate([own.sigmas[name] for own in outcomes]) for name in outcomes[0].sigmas}
        return cls(**arrays, sigmas=sigmas)


Results = dict[str, list[Outcome]]  # by method, one outcome a split


def gather(by_split: Iterable[Mapping[str, Outcome]]) -> Results:
    results: Results = {}
    for outcomes in by_split:
        for name, outcome in outcomes.items():
            results.setdefault(name, []).append(outcome)
    return results


class Passed(NamedTuple):
    """A committee's learners, run once over some rows."""

    committee: Committee
    parts: Normal
    shifts: list[Shift]

    @classmethod
    def of(cls, model: UncertaintyBoostingRegressor, frame: pd.DataFrame, target: str = TARGET) -> "Passed":
        committee, frame = model.committees_[target], frame[model.feature_names_in_]
        return cls(committee, committee.parts(frame), [stage.shift(frame) for stage in committee.stages])

    def whole(self) -> Forecast:
        return self.committee.fuse(self.parts, self.shifts)

    def fused(self, rule: Any, stages: slice = slice(None)) -> Forecast:
        """Without boosting on residuals: under another rule, or from only some modalities."""
        other = replace(self.committee, stages=self.committee.stages[stages], rule=rule, residuals=None)
        parts = Normal(*(values[:, : len(self.shifts)][:, stages] for values in self.parts))
        return other.fuse(parts, self.shifts[stages])


def outcomes_of(split: Split, fits: Mapping[str, Passed], methods: Iterable[str]) -> dict[str, Outcome]:
    """The training mean, each modality alone, and `methods`. Under "auto", the stages are also unboosted."""
    plain, outcomes = fits["auto"], {Method.MEAN: split.training_mean()}
    names = [stage.name for stage in plain.committee.stages]
    for index, name in enumerate(names):
        outcomes[name.capitalize()] = split.of_forecast(plain.fused("mean", slice(index, index + 1)))
    for name in methods:
        boosting, rule = METHODS[name]
        forecast = plain.whole() if boosting == "auto" else fits.get(boosting, plain).fused(rule)
        outcomes[name] = split.of_forecast(forecast, names)
    return outcomes


def our_methods(
    split: Split, modalities: Mapping[str, Any], methods: Collection[str], learners: Any = None
) -> dict[str, Outcome]:
    """Methods that boost alike share one fit."""
    fits = {
        boosting: Passed.of(split.fitted(modalities, boosting=boosting, learners=learners), split.test)
        for boosting in {"auto", *(METHODS[name][0] for name in methods)} - {"none"}
    }
    return outcomes_of(split, fits, methods)
