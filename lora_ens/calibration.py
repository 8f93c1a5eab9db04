"""From an answer's measures to the probability that it is right."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from lora_ens.cues.signs import CUES, cues
from lora_ens.errors import LoraEnsError
from lora_ens.examples import Example
from lora_ens.matching import Same, is_right
from lora_ens.prediction import Prediction
from lora_ens.seen import remember
from lora_ens.uncertainty import Array

MIN_OF_EACH_OUTCOME = 5
ENOUGH_FOR_ALL_MEASURES = 30  # of each outcome; with fewer, only likelihood is used
# A saved calibrator names its own measures, so this list can change without touching stored ensembles.
CALIBRATED_MEASURES = (
    "likelihood",
    "log_likelihood",
    "token_log_likelihood",
    "votes",
    "entropy",
    "peak_entropy",
    "mutual_information",
    "answer_reverse_mutual_information",
)
EXTRACT_MEASURES = (
    "likelihood",
    "log_likelihood",
    "votes",
    "entropy",
    "answer_reverse_mutual_information",
    "support",
    "echo",
    "length",
    *CUES,
)
# Measures overlap heavily; the penalty keeps a few hundred rows from setting them at odds.
PENALTY, PENALTY_WITH_CUES = 1 / 0.3, 1 / 0.03


class Judged(Protocol):
    """A prediction, or a stored row of one."""

    @property
    def measures(self) -> Mapping[str, float]: ...

    @property
    def cut_off(self) -> bool: ...


class Measured(NamedTuple):
    """An answer as a calibrator sees it. One that is empty counts as cut off."""

    measures: dict[str, float]
    cut_off: bool


def _judged(prediction: Prediction, example: Example, with_cues: bool) -> Sequence[Judged]:
    """The ensemble's answer, then the drafts."""
    answers = [prediction, *prediction.drafts]
    found = cues(prediction, example.context, example.prompt) if with_cues else [{}] * len(answers)
    return [Measured(answer.measures | own, not answer.is_whole) for answer, own in zip(answers, found)]


def are_extracts(answers: Sequence[Judged]) -> bool:
    """Whether most are taken from their contexts."""
    return 2 * sum(answer.measures.get("support", 0) > 0 for answer in answers) > len(answers)


class CannotCalibrate(LoraEnsError):
    """The answers are nearly all right, or nearly all wrong."""


@dataclass(frozen=True)
class Calibrator:
    """A logistic regression, held as plain numbers. A cut-off answer is a fragment, and gets 0."""

    weights: dict[str, float]
    intercept: float
    # The most that each measure added to a logit in the examples. One far outside them adds no more.
    ceilings: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, answers: Sequence[Judged], right: Sequence[bool], names: Sequence[str] = ()) -> "Calibrator":
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        right = [hit for hit, answer in zip(right, answers) if not answer.cut_off]
        answers = [answer for answer in answers if not answer.cut_off]
        hits, misses = sum(right), len(right) - sum(right)
        if min(hits, misses) < MIN_OF_EACH_OUTCOME:
            raise CannotCalibrate(
                f"Calibration needs at least {MIN_OF_EACH_OUTCOME} right and {MIN_OF_EACH_OUTCOME} wrong "
                f"answers to learn from, and found {hits} right and {misses} wrong."
            )
        usual = EXTRACT_MEASURES if CUES[0] in answers[0].measures else CALIBRATED_MEASURES
        names = names or (usual if min(hits, misses) >= ENOUGH_FOR_ALL_MEASURES else ["likelihood"])
        # Rounding keeps the scaler from blowing up a measure that is constant but for float noise.
        features = _features(answers, names).round(5)
        scaler = StandardScaler().fit(features)
        penalty = PENALTY_WITH_CUES if names == EXTRACT_MEASURES else PENALTY
        model = LogisticRegression(C=1 / penalty, max_iter=1000).fit(scaler.transform(features), right)
        weights = model.coef_[0] / scaler.scale_
        intercept, ceilings = model.intercept_[0] - weights @ scaler.mean_, (features * weights).max(axis=0)
        return cls(dict(zip(names, weights.tolist())), float(intercept), dict(zip(names, ceilings.tolist())))

    def __call__(self, answers: Sequence[Judged]) -> Array:
        terms = _features(answers, list(self.weights)) * list(self.weights.values())
        ceilings = [self.ceilings.get(name, np.inf) for name in self.weights]
        logits = np.minimum(terms, ceilings).sum(axis=1) + self.intercept
        return np.exp(-np.logaddexp(0, -logits)) * [not answer.cut_off for answer in answers]


def _features(answers: Sequence[Judged], names: Sequence[str]) -> Array:
    return np.array([[answer.measures[name] for name in names] for answer in answers]).reshape(-1, len(names))


@dataclass(frozen=True)
class Calibration:
    """A calibrator for the ensemble, and one for each member alone, so that the two compare fairly."""

    ensemble: Calibrator
    members: list[Calibrator | None]
    conditions: dict[str, Any]  # it applies only while these hold
    examples: int
    seen: str = ""  # their hashes; unknown for format version 1
    chooser: Calibrator | None = None  # picks the answer among the drafts, in place of the vote

    @classmethod
    def fit(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        same: Same,
        conditions: dict[str, Any],
    ) -> "Calibration":
        extracts = are_extracts(predictions)
        judged = [_judged(p, example, extracts) for p, example in zip(predictions, examples)]

        def calibrator(place: int) -> Calibrator:
            answers = [[p, *p.drafts][place].answer for p in predictions]
            right = [is_right(same, answer, example.answers) for answer, example in zip(answers, examples)]
            return Calibrator.fit([own[place] for own in judged], right)

        ensemble = calibrator(0)
        members: list[Calibrator | None] = [None] * len(predictions[0].drafts)
        for member in range(len(members)):
            with suppress(CannotCalibrate):
                members[member] = calibrator(1 + member)
        return cls(ensemble, members, conditions, len(examples), remember(examples))

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Calibration":
        members = [member and Calibrator(**member) for member in saved["members"]]
        nested: dict[str, Any] = {
            "ensemble": Calibrator(**saved["ensemble"]),
            "members": members,
            "conditions": dict(saved["conditions"]),
            "chooser": saved.get("chooser") and Calibrator(**saved["chooser"]),
        }
        return cls(**saved | nested)

    def apply(self, prediction: Prediction, example: Example) -> Prediction:
        calibrators = [self.ensemble, *self.members]
        with_cues = any(own and own.weights.keys() - prediction.measures.keys() for own in calibrators)
        judged = _judged(prediction, example, with_cues)
        chosen, *drafts = (
            replace(answer, confidence=float(calibrator([own])[0])) if calibrator else answer
            for answer, own, calibrator in zip([prediction, *prediction.drafts], judged, calibrators)
        )
        return replace(chosen, drafts=drafts)
