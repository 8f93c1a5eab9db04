"""Learning confidence and an abstention threshold from labelled examples, and applying them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lora_ens.confidence.abstention import Outcomes, Score, lowest_safe_score, out_of_reach
from lora_ens.confidence.calibration import Calibrator, CannotCalibrate
from lora_ens.data import Example, grouped
from lora_ens.data.matching import Match, Same, identify, is_right
from lora_ens.data.seen import mark, unseen
from lora_ens.data.splitting import folds_of, groups_of
from lora_ens.ensemble.manifest import Manifest
from lora_ens.inference.calibration import AnswerThreshold, Calibration, scores_of
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.voting import fit_reranker, rank
from lora_ens.settings import AnswerSettings

logger = logging.getLogger(__name__)

Conditions = dict[str, Any]
Predict = Callable[[Sequence[Example], Calibrator | None], list[Prediction]]  # given a reranker

LEARNED = "learned"  # the condition "choose" of a calibration that has a reranker


def conditions(
    manifest: Manifest, members: str, precision: str, match: Match, settings: AnswerSettings
) -> Conditions:
    """All that a calibration depends on. `members` is their checksum."""
    now = {
        "members": members,
        "precision": precision,
        "match": identify(match),
        "estimator": settings.estimator,
        "temperature": settings.sampling_temperature,
        "choose": settings.choose or LEARNED,
        "choices": settings.choices and sorted(settings.choices),
    }
    return now if settings.choose or reranker_for(manifest, now) else now | {"choose": "vote"}


def why_no_confidence(manifest: Manifest, now: Conditions, choose: str | None) -> str | None:
    calibration = manifest.calibration
    if calibration is None:
        return manifest.why_uncalibrated
    causes = changed(calibration.conditions, now)
    if calibration.reranker and not choose:  # it lapses with the rest, and is no cause
        causes = [name for name in causes if name != "choose"]
    return f"It was calibrated before a change of {' and '.join(causes)}." if causes else None


def why_no_threshold(manifest: Manifest, now: Conditions) -> str | None:
    if manifest.threshold is None:
        return "No threshold is set. Calibrate with max_error."
    causes = changed(manifest.threshold.conditions, now)
    return f"The threshold was set before a change of {' and '.join(causes)}." if causes else None


def changed(saved: Conditions, now: Conditions) -> list[str]:
    if isinstance(rule := saved.get("match"), dict) and isinstance(now["match"], dict):
        saved = saved | {"match": now["match"] | rule}  # up to format version 3, only its name was kept
    return [name for name, value in now.items() if saved.get(name) != value]


def in_force(manifest: Manifest, now: Conditions) -> Manifest:
    """Without a calibration or threshold that was learned under other conditions."""
    parts = {"calibration": manifest.calibration, "threshold": manifest.threshold}
    void: dict[str, Any] = {name: None for name, own in parts.items() if own and changed(own.conditions, now)}
    return replace(manifest, **void)


def reranker_for(manifest: Manifest, now: Conditions) -> Calibrator | None:
    calibration = in_force(manifest, now).calibration
    return calibration.reranker if calibration else None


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


class Answerer(NamedTuple):
    """An ensemble as it answers now."""

    predict: Predict
    same: Same
    now: Conditions


def calibrated(manifest: Manifest, examples: list[Example], answerer: Answerer, may_choose: bool) -> Manifest:
    predict, same, now = answerer
    predictions = predict(examples, None)
    learned = fit_reranker(predictions, examples, same) if may_choose else None
    if learned:  # confidence is learned from what a reranker picks in rows that are new to it
        picks = [rank(p.drafts, same, None, own)[0].draft for p, own in zip(predictions, learned.held_out)]
        other = [n for n, p in enumerate(predictions) if picks[n].token_ids != p.token_ids]
        for fold in grouped(other, lambda n: id(learned.held_out[n])):
            for n, prediction in zip(fold, predict([examples[n] for n in fold], learned.held_out[fold[0]])):
                predictions[n] = prediction
    reranker = learned.reranker if learned else None
    now = now | ({"choose": LEARNED if reranker else "vote"} if may_choose else {})
    calibration = replace(Calibration.fit(predictions, examples, same, now), reranker=reranker)
    if manifest.threshold:
        logger.warning("The abstention threshold is dropped. Calibrate with max_error to set another.")
    return replace(manifest, calibration=calibration, why_uncalibrated=None, threshold=None)


def _rows_to_test(
    manifest: Manifest, examples: list[Example], answerer: Answerer
) -> tuple[Manifest, Score, list[Example]]:
    """A score, and rows that have shaped neither it nor the choice of answers.

    That is `confidence`, unless there is none or its calibrator saw most of the rows. Then it is
    `likelihood`, which needs no fitting. If a reranker saw them too, both are learned again on one half.
    """
    if not (calibration := in_force(manifest, answerer.now).calibration):
        return manifest, "likelihood", examples
    new = [examples[index] for index in unseen(examples, calibration.seen)] if calibration.seen else []
    if 2 * len(set(map(mark, new))) > len(set(map(mark, examples))):
        return manifest, "confidence", new
    if not calibration.reranker:
        return manifest, "likelihood", examples
    folds = folds_of(examples, 2)
    halves = [[example for example, fold in zip(examples, folds) if fold == half] for half in (1, 0)]
    logger.info("Confidence was learned from these examples, so it is learned again from half of them.")
    manifest = calibrated(replace(manifest, threshold=None), halves[0], answerer, may_choose=True)
    return manifest, "confidence", halves[1]


def with_threshold(
    manifest: Manifest, examples: list[Example], answerer: Answerer, traffic: list[Example], goal: tuple
) -> Manifest:
    """`traffic` is all the rows as they came. `examples` are those that the members were not trained on."""
    (predict, same, now), (max_error, probability, max_new_tokens) = answerer, goal
    in_use = bool(in_force(manifest, now).calibration)
    manifest, score, examples = _rows_to_test(manifest, examples, answerer)
    if in_use and manifest.calibration:
        now = now | {"choose": manifest.calibration.conditions["choose"]}
    asked = list({(own.context, own.prompt): own for own in traffic}.values())
    answered = with_trust(predict(asked, reranker_for(manifest, now)), asked, manifest, now)
    by_text = {(own.context, own.prompt): p for own, p in zip(asked, answered)}

    def predictions(rows: Sequence[Example], _: object = None) -> list[Prediction]:
        return [by_text[own.context, own.prompt] for own in rows]

    def outcomes(rows: list[Example]) -> Outcomes:
        right = [is_right(same, p.answer, own.answers) for p, own in zip(predictions(rows), rows)]
        return Outcomes(scores_of(predictions(rows), score), np.array(right, float), groups_of(rows))

    tested, whole = outcomes(examples), outcomes(traffic)
    if (value := lowest_safe_score(tested, max_error, probability, whole)) is None:
        raise out_of_reach(max(tested, whole, key=lambda own: -own.right.mean()), max_error, probability)
    share, distinct = float(np.mean(tested.scores >= value)), len(set(map(mark, examples)))
    threshold = AnswerThreshold(score, value, max_error, probability, share, distinct, now, max_new_tokens)
    if not in_use:
        with suppress(CannotCalibrate):
            manifest = calibrated(
                replace(manifest, threshold=None), examples, Answerer(predictions, same, now), False
            )
    return replace(manifest, threshold=threshold)
