"""Learning confidence and an abstention threshold from labelled examples, and applying them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lora_ens.abstention import Score, Threshold
from lora_ens.calibration import Calibration, Calibrator, CannotCalibrate
from lora_ens.config import AnswerSettings
from lora_ens.examples import Example
from lora_ens.language.manifest import Manifest
from lora_ens.language.voting import learn_chooser, rank
from lora_ens.matching import Match, Same, describe, is_right
from lora_ens.prediction import Prediction
from lora_ens.seen import mark, unseen

logger = logging.getLogger(__name__)

Conditions = dict[str, Any]
Predict = Callable[[Sequence[Example], Calibrator | None], list[Prediction]]  # given a chooser

LEARNED = "learned"  # the condition "choose" of a calibration that has a chooser


def conditions(
    manifest: Manifest, members: str, precision: str, match: Match, settings: AnswerSettings
) -> Conditions:
    """All that a calibration depends on. `members` is their checksum."""
    now = {
        "members": members,
        "precision": precision,
        "match": describe(match),
        "estimator": settings.estimator,
        "temperature": settings.sampling_temperature,
        "choose": settings.choose or LEARNED,
        "choices": settings.choices and sorted(settings.choices),
    }
    return now if settings.choose or chooser_for(manifest, now) else now | {"choose": "vote"}


def why_no_confidence(manifest: Manifest, now: Conditions, choose: str | None) -> str | None:
    calibration = manifest.calibration
    if calibration is None:
        return manifest.why_uncalibrated
    causes = changed(calibration.conditions, now)
    if calibration.chooser and not choose:  # it lapses with the rest, and is no cause
        causes = [name for name in causes if name != "choose"]
    return f"It was calibrated before a change of {' and '.join(causes)}." if causes else None


def changed(saved: Conditions, now: Conditions) -> list[str]:
    return [name for name, value in now.items() if saved.get(name) != value]


def in_force(manifest: Manifest, now: Conditions) -> Manifest:
    """Without a calibration or threshold that was learned under other conditions."""
    parts = {"calibration": manifest.calibration, "threshold": manifest.threshold}
    void: dict[str, Any] = {name: None for name, own in parts.items() if own and changed(own.conditions, now)}
    return replace(manifest, **void)


def chooser_for(manifest: Manifest, now: Conditions) -> Calibrator | None:
    calibration = in_force(manifest, now).calibration
    return calibration.chooser if calibration else None


def with_trust(
    predictions: list[Prediction], examples: Sequence[Example], manifest: Manifest, now: Conditions
) -> list[Prediction]:
    """With `confidence` and `abstain`, where they apply."""
    manifest = in_force(manifest, now)
    if calibration := manifest.calibration:
        predictions = list(map(calibration.apply, predictions, examples))
    if threshold := manifest.threshold:
        predictions = [replace(p, abstain=threshold.abstains(p)) for p in predictions]
    return predictions


def untrained(examples: Sequence[Example], manifest: Manifest) -> list[Example]:
    """Members are right too often on what they were trained on, so that is left out."""
    fresh = [examples[index] for index in unseen(examples, manifest.seen)]
    if not fresh:
        raise CannotCalibrate(
            f"The members were trained on all {len(examples):,} examples, so those can show nothing."
        )
    if len(fresh) < len(examples):
        logger.warning(
            "Leaving out %d examples that the members were trained on.", len(examples) - len(fresh)
        )
    return fresh


def calibrated(
    manifest: Manifest,
    examples: list[Example],
    predict: Predict,
    same: Same,
    now: Conditions,
    may_choose: bool,
) -> Manifest:
    predictions = predict(examples, None)
    chooser = learn_chooser(predictions, examples, same) if may_choose else None
    if chooser:
        picks = [rank(p.drafts, same, None, chooser)[0].draft for p in predictions]
        other = [n for n, p in enumerate(predictions) if picks[n].token_ids != p.token_ids]
        for n, prediction in zip(other, predict([examples[n] for n in other], chooser)):
            predictions[n] = prediction
    now = now | ({"choose": LEARNED if chooser else "vote"} if may_choose else {})
    calibration = replace(Calibration.fit(predictions, examples, same, now), chooser=chooser)
    if manifest.threshold:
        logger.warning("The abstention threshold is dropped. Calibrate with max_error to set another.")
    return replace(manifest, calibration=calibration, why_uncalibrated=None, threshold=None)


def with_threshold(
    manifest: Manifest,
    examples: list[Example],
    predict: Predict,
    same: Same,
    now: Conditions,
    max_error: float,
    probability: float,
) -> Manifest:
    """The threshold is tested on a score that none of the rows has shaped.

    That is `confidence`, unless there is none or its calibrator saw most of these rows. Then it is
    `likelihood`, which needs no fitting.
    """
    examples = list({mark(example): example for example in examples}.values())  # a copy is no new evidence
    calibration = in_force(manifest, now).calibration
    new = unseen(examples, calibration.seen) if calibration and calibration.seen else []
    score: Score = "confidence" if 2 * len(new) > len(examples) else "likelihood"
    if score == "confidence":
        examples = [examples[index] for index in new]
    predictions = with_trust(predict(examples, chooser_for(manifest, now)), examples, manifest, now)
    right = [is_right(same, p.answer, example.answers) for p, example in zip(predictions, examples)]
    threshold = Threshold.fit(predictions, right, score, max_error, probability, now)
    if not calibration:
        with suppress(CannotCalibrate):
            manifest = calibrated(
                replace(manifest, threshold=None),
                examples,
                lambda *_: predictions,
                same,
                now,
                may_choose=False,
            )
    return replace(manifest, threshold=threshold)
