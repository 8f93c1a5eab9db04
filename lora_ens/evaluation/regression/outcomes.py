"""What each method predicted for one split's test rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm

from lora_ens.boosting.committee import Committee, Forecast
from lora_ens.boosting.learner import Normal
from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
from lora_ens.confidence import Array

LEVEL = 0.9


class Method:
    MEAN, UNBOOSTED, DEFAULT = "Training mean", "Unboosted mean", "lora-ens default"
    VANILLA, UA, UA_WEIGHTED = "Vanilla ensemble", "UA ensemble", "UA ensemble (weighted)"


METHODS = {  # boosting, fusion
    Method.UNBOOSTED: ("none", "mean"),
    Method.VANILLA: ("loss", "mean"),
    Method.UA: ("uncertainty", "mean"),
    Method.UA_WEIGHTED: ("uncertainty", "inverse_sigma"),
    "Unboosted, learned fusion": ("none", "learned"),
    Method.DEFAULT: ("uncertainty", "learned"),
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


def fused_again(committee: Committee, parts: Normal, rule: Any, stages: slice = slice(None)) -> Forecast:
    """From the same learners under another rule, or from only some of them."""
    own = committee.stages[stages]
    other = Committee(own, rule, committee.y, committee.groups, committee.centre, committee.scale)
    return other.fuse(Normal(parts.mean[:, stages], parts.sigma[:, stages]))


def our_methods(
    split: Split, modalities: Mapping[str, Any], methods: Iterable[str], learners: Any = None
) -> dict[str, Outcome]:
    """The training mean, each modality alone, and `methods`. Those that boost alike share one fit."""
    fits: dict[str, tuple[Committee, Normal]] = {}
    for boosting in dict.fromkeys(["none", *(METHODS[name][0] for name in methods)]):
        model = split.fitted(modalities, boosting=boosting, learners=learners)
        fits[boosting] = model.committee_, model.committee_.parts(split.test[model.feature_names_in_])
    outcomes = {Method.MEAN: split.training_mean()}
    for index, name in enumerate(modalities):
        outcomes[name.capitalize()] = split.of_forecast(
            fused_again(*fits["none"], "mean", slice(index, index + 1))
        )
    for name in methods:
        boosting, rule = METHODS[name]
        outcomes[name] = split.of_forecast(fused_again(*fits[boosting], rule), list(modalities))
    return outcomes
