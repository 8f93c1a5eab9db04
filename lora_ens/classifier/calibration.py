"""From scores to probabilities, answers, confidence and prediction sets."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from lora_ens.classifier.committee import Scores
from lora_ens.classifier.labels import Truth
from lora_ens.confidence import Array, conformal
from lora_ens.confidence.calibration import Calibrator, CannotCalibrate
from lora_ens.confidence.novelty import Novelty
from lora_ens.confidence.scaling import Scaling

# Of held-out rows. An out-of-scope request is worded like any other, so the limit must lie close.
UNFAMILIAR_SHARE = 0.0325
CUTS = np.linspace(0.5, 0.04, 47)
MIN_FOR_OWN_CUT = 10  # rows that have the label
MEASURES = ("likelihood", "log_likelihood")


class Decisions(NamedTuple):
    """One for each row."""

    probabilities: Array
    chosen: Truth
    confidence: Array
    novelty: Array
    unfamiliar: np.ndarray

    @property
    def trust(self) -> Array:
        """0, which no threshold accepts, for an unfamiliar row."""
        return np.where(self.unfamiliar, 0, self.confidence)


def _best_cuts(probabilities: Array, truth: Truth, never_empty: bool) -> Array:
    """For each label, by micro F1 plus macro F1. Under one cut-off for all, a rare label is seldom chosen."""
    forced = never_empty & (probabilities == probabilities.max(axis=1, keepdims=True))
    choices = ((probabilities >= cut) | forced for cut in CUTS)
    # [cuts, labels], each. F1 is twice the first over the second.
    hits, sizes = np.stack([((own & truth).sum(axis=0), own.sum(axis=0)) for own in choices], axis=1)
    sizes = np.maximum(1, sizes + truth.sum(axis=0))
    common, labels = (hits.sum(axis=1) / sizes.sum(axis=1)).argmax(), np.arange(truth.shape[1])
    places = np.full(len(labels), common)
    for _ in range(3):  # micro F1 ties the labels together, so it is linearised at the present cuts
        total = sizes[places, labels].sum()
        micro = (hits - sizes * hits[places, labels].sum() / total) / total
        best = (micro + hits / sizes / len(labels)).argmax(axis=0)
        places = np.where(truth.sum(axis=0) >= MIN_FOR_OWN_CUT, best, common)
    return CUTS[places]


@dataclass(frozen=True)
class Calibration:
    scaling: Scaling
    novelty: Novelty
    unit: float  # of distance: the standard deviation of held-out ones
    least_likely: Array  # for each held-out row, the least probability of its labels
    groups: int
    # With several labels a row:
    cut: float | Array = np.inf  # the probability from which each is chosen
    never_empty: bool = True
    whole: Calibrator | None = None  # that all of them are right

    @classmethod
    def fit(cls, scores: Scores, truth: Truth, weights: Array, groups: np.ndarray, several: bool) -> Self:
        scaling, unit = Scaling.fit(scores.logits, truth, weights, several)[0], scores.distances.std() + 1e-3
        probabilities = scaling(scores.logits)
        novelty = Novelty.of_distances(scores.distances / unit, UNFAMILIAR_SHARE)
        least = np.where(truth, probabilities, 1).min(axis=1)
        found = cls(scaling, novelty, float(unit), least, len(np.unique(groups)))
        if not several:
            return found
        never_empty = bool(truth.any(axis=1).all())
        found = replace(found, cut=_best_cuts(probabilities, truth, never_empty), never_empty=never_empty)
        chosen = found.chosen(probabilities)
        with suppress(CannotCalibrate):
            right = (chosen == truth).all(axis=1).tolist()
            found = replace(
                found, whole=Calibrator.fit(_measured(probabilities, chosen), right, usual=MEASURES)
            )
        return found

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "scaling": Scaling(*saved["scaling"]),
            "novelty": Novelty.from_saved(saved["novelty"]),
            "whole": saved["whole"] and Calibrator(**saved["whole"]),
        }
        return cls(**saved | nested)

    def chosen(self, probabilities: Array) -> Truth:
        best = np.arange(probabilities.shape[-1]) == probabilities.argmax(axis=-1)[..., None]
        return (probabilities >= self.cut) | (best & self.never_empty)

    def likelihood(self, probabilities: Array, chosen: Truth) -> Array:
        """Of a row's whole answer."""
        return np.where(chosen, probabilities, 1 - probabilities * self.scaling.several).prod(axis=-1)

    def __call__(self, scores: Scores) -> Decisions:
        chosen = self.chosen(probabilities := self.scaling(scores.logits))
        right = (
            self.whole(_measured(probabilities, chosen))
            if self.whole
            else self.likelihood(probabilities, chosen)
        )
        found = np.array(list(map(self.novelty.familiarity, scores.distances / self.unit))).reshape(-1, 3).T
        return Decisions(probabilities, chosen, right * found[2], found[0], found[1].astype(bool))

    def sets(self, probabilities: Array, level: float) -> Truth:
        """They hold all of a row's labels with probability `level`, and always hold its answer."""
        if self.groups < level / (1 - level) - 1e-6:
            return np.ones(probabilities.shape, bool)
        least = -conformal.quantile(-self.least_likely, conformal.corrected(level, self.groups))
        return (probabilities >= least) | self.chosen(probabilities)


def _measured(probabilities: Array, chosen: Truth) -> list[dict[str, float]]:
    logs = np.log(np.where(chosen, probabilities, 1 - probabilities).clip(min=1e-12)).sum(axis=1)
    return [dict(zip(MEASURES, (np.exp(own), own))) for own in logs]
