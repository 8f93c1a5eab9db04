"""An ensemble's calibrators and threshold, applied to its predictions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress, cycle
from typing import Any

import numpy as np

from lora_ens.confidence import Array
from lora_ens.confidence.abstention import Score, Threshold
from lora_ens.confidence.calibration import (
    CALIBRATED_MEASURES,
    PENALTY,
    Calibrator,
    CannotCalibrate,
    Measured,
)
from lora_ens.data import NO_ANSWER, Example, Same, is_right
from lora_ens.inference.extractive.cues import CUES, cues
from lora_ens.inference.extractive.reranking import Reranker
from lora_ens.inference.free_text import fit_sentences, with_sentence_confidence
from lora_ens.inference.prediction import (
    ANSWER_LOGIT,
    ANSWERABLE,
    DISTANCE,
    LOG_SHARE,
    SEMANTIC_ENTROPY,
    SHARE,
    Prediction,
)
from lora_ens.inference.structured.calibration import Calibrators, fit_fields, with_field_confidence

EXTRACT_MEASURES = (
    *("likelihood", "log_likelihood", "votes", "entropy", "answer_reverse_mutual_information"),
    *("support", "echo", "length", *CUES),
)
OPTIONAL_MEASURES = (SEMANTIC_ENTROPY, SHARE, LOG_SHARE)  # used where the answers have them
PENALTY_WITH_CUES = 1 / 0.03
ANSWERABLE_MEASURES = (
    ANSWER_LOGIT,
    "log_likelihood",
    "support",
    "pull",
    "sentence_coverage",
    "clause_coverage",
)
ANSWERABLE_PENALTY = 0.25  # its measures overlap little; a heavier one leaves clear cases in doubt
# Of a prompt being unanswerable, beyond what the user's own examples show.
PRIOR_ODDS = 0.1


def are_extracts(predictions: Sequence[Prediction]) -> bool:
    """Whether most are taken from their contexts."""
    return 2 * sum(p.measures["support"] > 0 for p in predictions) > len(predictions)


def _measured(prediction: Prediction, example: Example, with_cues: bool) -> list[dict[str, float]]:
    """The ensemble's answer, then the drafts."""
    answers = [prediction, *prediction.drafts]
    found = cues(prediction, example.context, example.prompt) if with_cues else [{}] * len(answers)
    return [answer.measures | own for answer, own in zip(answers, found)]


def _fit_answerable(measured: Sequence[Measured], answerable: Sequence[bool], made: int) -> Calibrator:
    """So many of the unanswerable examples were `made`, and their number says nothing of real traffic."""
    fitted = Calibrator.fit(
        measured,
        answerable,
        usual=ANSWERABLE_MEASURES,
        penalty=ANSWERABLE_PENALTY,
        few=[ANSWER_LOGIT],
        smooth=False,
    )
    unanswerable = len(answerable) - sum(answerable)
    expected = unanswerable - made + PRIOR_ODDS * sum(answerable) * bool(made)
    return replace(fitted, intercept=fitted.intercept + float(np.log(unanswerable / expected)))


@dataclass(frozen=True)
class Calibration:
    """A calibrator for the ensemble, and one for each member alone, so that the two compare fairly."""

    ensemble: Calibrator
    members: list[Calibrator | None]
    conditions: dict[str, Any]  # it applies only while these hold
    examples: int
    seen: str = ""  # their hashes; unknown for format version 1
    reranker: Reranker | None = None  # picks the answer among the drafts, in place of the vote
    # Whether there is an answer: for the ensemble, then each member. The others then assume that there is.
    answerable: list[Calibrator] = field(default_factory=list)
    fields: Calibrators = field(default_factory=list)
    sentences: Calibrator | None = None

    @classmethod
    def fit(
        cls,
        predictions: Sequence[Prediction],
        examples: Sequence[Example],
        same: Same,
        conditions: dict[str, Any],
        made: int = 0,
    ) -> "Calibration":
        """The last `made` examples are unanswerable ones that were made from the others."""
        answerable = [example.answers != NO_ANSWER for example in examples]
        judged = ANSWER_LOGIT in predictions[0].measures
        extracts = are_extracts(list(compress(predictions, answerable)))
        measured = [_measured(p, example, extracts or judged) for p, example in zip(predictions, examples)]
        usual, penalty = (EXTRACT_MEASURES, PENALTY_WITH_CUES) if extracts else (CALIBRATED_MEASURES, PENALTY)
        asked = min(len(p.drafts) for p in predictions)
        places, deciders = range(1 + asked), []
        with suppress(CannotCalibrate):
            if judged:
                deciders = [_fit_answerable([own[n] for own in measured], answerable, made) for n in places]

        def calibrator(place: int) -> Calibrator:
            answers = [[p, *p.drafts][place] for p in predictions]
            right = [is_right(same, p.answer, example.answers) for p, example in zip(answers, examples)]
            rows = [
                own[place] if p.is_whole and (has_one or not judged) else None
                for own, p, has_one in zip(measured, answers, answerable)
            ]
            names = [*usual, *(own for own in OPTIONAL_MEASURES if own in answers[0].measures)]
            return Calibrator.fit(rows, right, usual=names, penalty=penalty, against=DISTANCE)

        ensemble = calibrator(0)
        members: list[Calibrator | None] = [None] * asked
        for member in range(len(members)):
            with suppress(CannotCalibrate):
                members[member] = calibrator(1 + member)
        fields = fit_fields(predictions, examples) if predictions[0].fields else []
        sentences, count = fit_sentences(predictions, examples, same), len(examples) - made
        return cls(
            ensemble, members, conditions, count, answerable=deciders, fields=fields, sentences=sentences
        )

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Calibration":
        reranker = saved.pop("chooser", saved.get("reranker"))  # its name up to format version 3
        nested: dict[str, Any] = {
            "ensemble": Calibrator(**saved["ensemble"]),
            "members": [member and Calibrator(**member) for member in saved["members"]],
            "conditions": dict(saved["conditions"]),
            "reranker": reranker and Reranker(**reranker),
            "answerable": [Calibrator(**own) for own in saved.get("answerable", ())],
            "fields": [own and Calibrator(**own) for own in saved.get("fields", ())],
            "sentences": saved.get("sentences") and Calibrator(**saved["sentences"]),
        }
        return cls(**saved | nested)

    def apply(self, prediction: Prediction, example: Example) -> Prediction:
        answers, calibrators = [prediction, *prediction.drafts], [self.ensemble, *self.members]
        needed = {name for own in (*calibrators, *self.answerable) if own for name in own.weights}
        measured = _measured(prediction, example, bool(needed - prediction.measures.keys()))
        for place, (own, calibrator) in enumerate(zip(measured, _for_each(calibrators))):
            if calibrator:
                confidence = float(calibrator([own if answers[place].is_whole else None])[0])
                answers[place] = replace(answers[place], confidence=confidence)
        for place, (own, calibrator) in enumerate(zip(measured, _for_each(self.answerable))):
            judgement = {ANSWERABLE: float(calibrator([own])[0])}
            answers[place] = replace(answers[place], measures=answers[place].measures | judgement)
        chosen = with_field_confidence(replace(answers[0], drafts=answers[1:]), self.fields)
        return with_sentence_confidence(chosen, self.sentences)


def _for_each[T](calibrators: list[T]) -> Iterator[T]:
    """The ensemble's, then the members'. One that is not always asked borrows an earlier member's."""
    return chain(calibrators[:1], cycle(calibrators[1:]))


def scores_of(predictions: Sequence[Prediction], score: Score) -> Array:
    """0, which no threshold accepts, for an answer that cannot be trusted whatever its score."""
    return np.array([getattr(p, score) if p.is_whole and not p.unfamiliar else 0 for p in predictions], float)


@dataclass(frozen=True)
class AnswerThreshold(Threshold):
    max_new_tokens: int | None = None  # longer answers were cut off in the test, so they are not accepted

    def abstains(self, prediction: Prediction) -> bool:
        untested = len(prediction.token_ids) > (self.max_new_tokens or np.inf)
        return bool(untested or scores_of([prediction], self.score)[0] < self.value)
