"""Statistics of stored rows, for the ensemble and for a single model (the mean over members)."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

import numpy as np

from lora_ens.confidence import Array
from lora_ens.confidence.calibration import Calibrator, CannotCalibrate
from lora_ens.confidence.measures import MEASURES
from lora_ens.data import seed_for
from lora_ens.evaluation import metrics
from lora_ens.evaluation.metrics import Estimate
from lora_ens.evaluation.rows import SAMPLED, TEN_SAMPLES, Evaluation, Graded, Row
from lora_ens.inference.prediction import DISTANCE, SEMANTIC_ENTROPY, TEXT_MEASURES

FOLDS = 5
TRUST = TEXT_MEASURES | {
    DISTANCE: -1,
    SEMANTIC_ENTROPY: -1,
}  # of the measures that come from outside `MEASURES`

Metric = Callable[[Array, Array, Array], Array]


class Answers:
    """One answerer's answers to some rows. Each statistic has one value a resample."""

    def __init__(self, graded: Sequence[Graded], groups: Sequence[str], counts: Array) -> None:
        self.graded, self.counts = graded, counts
        self.groups = groups
        self.right = self.values("right")
        self.probability = cache(self._probability)

    def values(self, name: str) -> Array:
        """A field or a measure; NaN where it is None."""
        return np.array(
            [g.measures[name] if name in g.measures else getattr(g, name) for g in self.graded], float
        )

    def trust(self, name: str) -> Array:
        return self.values(name) * (MEASURES[name].trust if name in MEASURES else TRUST.get(name, 1))

    def mean(self, name: str) -> Array:
        return metrics.mean(self.values(name), self.counts)

    def rate(self, metric: Metric, score: Array, outcome: Array | None = None) -> Array:
        if np.isnan(score).any():
            return np.full(len(self.counts), np.nan)
        return metric(score, self.right if outcome is None else outcome, self.counts)

    def _probability(self, name: str) -> Array:
        """`confidence` as it is; any other measure calibrated alone, on the other folds of these rows."""
        if name == "confidence":
            return self.values(name)
        folds = np.array([seed_for(group) % FOLDS for group in self.groups])
        probability = np.full(len(folds), np.nan)
        measured = [None if graded.cut_off else graded.measures for graded in self.graded]
        try:
            for fold in np.unique(folds):
                others = [own if other != fold else None for own, other in zip(measured, folds)]
                calibrator = Calibrator.fit(others, [graded.right for graded in self.graded], [name])
                probability[folds == fold] = calibrator(measured)[folds == fold]
        except CannotCalibrate:
            probability[:] = np.nan
        return probability


Statistic = Callable[[Answers], Array]


class Sides:
    """The ensemble and its members on the same rows and resamples, so that differences are paired."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows, self.groups = rows, [row.group for row in rows]
        self.counts = metrics.resamples(self.groups)
        self.ensemble = Answers([row.chosen for row in rows], self.groups, self.counts)

    @cached_property
    def members(self) -> list[Answers]:
        return [Answers(own, self.groups, self.counts) for own in zip(*(row.members for row in self.rows))]

    def single(self, statistic: Statistic) -> Array:
        return np.mean([statistic(member) for member in self.members], axis=0)

    def both(self, statistic: Statistic) -> list[Estimate]:
        """For the ensemble, for a single model, and the first less the second."""
        ensemble, single = statistic(self.ensemble), self.single(statistic)
        return [Estimate.of(values) for values in (ensemble, single, ensemble - single)]


def average(name: str) -> Statistic:
    return lambda answers: answers.mean(name)


def ranking(metric: Metric, name: str, outcome: Array | None = None) -> Statistic:
    return lambda answers: answers.rate(metric, answers.trust(name), outcome)


def calibrated(metric: Metric, name: str) -> Statistic:
    return lambda answers: answers.rate(metric, answers.probability(name))


def shifts(evaluation: Evaluation) -> Iterator[tuple[str, Sides, Array]]:
    """Each foreign step, its rows with familiar ones, and which are those.

    The ladder has a familiar step of its own. Any other shift is one of the held-out questions.
    """
    familiar, others = evaluation.about["familiar"], evaluation.about.get("other_shifts", [])
    ladder = [step for step in evaluation.steps if step not in others]
    known = ladder[: ladder.index(familiar) + 1] if familiar in ladder else ladder
    for step in (own for own in evaluation.steps if own not in known):
        sides = Sides(evaluation.select(familiar if step in ladder else None) + evaluation.select(step))
        yield step, sides, np.array([row.step != step for row in sides.rows], float)


def paper_estimators(evaluation: Evaluation, step: str, names: Sequence[str]) -> dict[str, list[Estimate]]:
    """The mean of each of `names` under the paper's three estimators."""
    sampled, ten = Sides(evaluation.select(step, SAMPLED)), Sides(evaluation.select(step, TEN_SAMPLES))
    return {
        "single": [Estimate.of(sampled.single(average(name))) for name in names],
        "single, ten samples": [Estimate.of(ten.ensemble.mean(name)) for name in names],
        "ensemble": [Estimate.of(sampled.ensemble.mean(name)) for name in names],
    }
