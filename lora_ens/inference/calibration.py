"""An ensemble's calibrators and threshold, applied to its predictions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lora_ens.confidence import Array
from lora_ens.confidence.abstention import Score, Threshold
from lora_ens.confidence.calibration import Calibrator, CannotCalibrate, Measured
from lora_ens.data import Example, Same, is_right
from lora_ens.data.seen import remember
from lora_ens.inference.extractive.cues import CUES, cues
from lora_ens.inference.prediction import Prediction

EXTRACT_MEASURES = (
    *("likelihood", "log_likelihood", "votes", "entropy", "answer_reverse_mutual_information"),
    *("support", "echo", "length", *CUES),
)
PENALTY_WITH_CUES = 1 / 0.03


def are_extracts(predictions: Sequence[Prediction]) -> bool:
    """Whether most are taken from their contexts."""
    return 2 * sum(p.measures["support"] > 0 for p in predictions) > len(predictions)


def _measured(prediction: Prediction, example: Example, with_cues: bool) -> list[Measured]:
    """The ensemble's answer, then the drafts."""
    answers = [prediction, *prediction.drafts]
    found = cues(prediction, example.context, example.prompt) if with_cues else [{}] * len(answers)
    return [answer.measures | own if answer.is_whole else None for answer, own in zip(answers, found)]


@dataclass(frozen=True)
class Calibration:
    """A calibrator for the ensemble, and one for each member alone, so that the two compare fairly."""

    ensemble: Calibrator
    members: list[Calibrator | None]
    conditions: dict[str, Any]  # it applies only while these hold
    examples: int
    seen: str = ""  # their hashes; unknown for format version 1
    reranker: Calibrator | None = None  # picks the answer among the drafts, in place of the vote

    @classmethod
    def fit(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        same: Same,
        conditions: dict[str, Any],
    ) -> "Calibration":
        extracts = are_extracts(predictions)
        measured = [_measured(p, example, extracts) for p, example in zip(predictions, examples)]
        options: Any = {"usual": EXTRACT_MEASURES, "penalty": PENALTY_WITH_CUES} if extracts else {}

        def calibrator(place: int) -> Calibrator:
            answers = [[p, *p.drafts][place].answer for p in predictions]
            right = [is_right(same, answer, example.answers) for answer, example in zip(answers, examples)]
            return Calibrator.fit([own[place] for own in measured], right, **options)

        ensemble = calibrator(0)
        members: list[Calibrator | None] = [None] * len(predictions[0].drafts)
        for member in range(len(members)):
            with suppress(CannotCalibrate):
                members[member] = calibrator(1 + member)
        return cls(ensemble, members, conditions, len(examples), remember(examples))

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Calibration":
        reranker = saved.pop("chooser", saved.get("reranker"))  # its name up to format version 3
        nested: dict[str, Any] = {
            "ensemble": Calibrator(**saved["ensemble"]),
            "members": [member and Calibrator(**member) for member in saved["members"]],
            "conditions": dict(saved["conditions"]),
            "reranker": reranker and Calibrator(**reranker),
        }
        return cls(**saved | nested)

    def apply(self, prediction: Prediction, example: Example) -> Prediction:
        calibrators = [self.ensemble, *self.members]
        with_cues = any(own and own.weights.keys() - prediction.measures.keys() for own in calibrators)
        measured = _measured(prediction, example, with_cues)
        chosen, *drafts = (
            replace(answer, confidence=float(calibrator([own])[0])) if calibrator else answer
            for answer, own, calibrator in zip([prediction, *prediction.drafts], measured, calibrators)
        )
        return replace(chosen, drafts=drafts)


def scores_of(predictions: Sequence[Prediction], score: Score) -> Array:
    return np.array([getattr(p, score) if p.is_whole else 0 for p in predictions], float)


@dataclass(frozen=True)
class AnswerThreshold(Threshold):
    max_new_tokens: int | None = None  # longer answers were cut off in the test, so they are not accepted

    def abstains(self, prediction: Prediction) -> bool:
        untested = len(prediction.token_ids) > (self.max_new_tokens or np.inf)
        return bool(untested or scores_of([prediction], self.score)[0] < self.value)
