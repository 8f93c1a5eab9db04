"""Learning confidence and an abstention threshold from labelled examples."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lora_ens.confidence.abstention import Outcomes, Score, lowest_safe_score, out_of_reach
from lora_ens.confidence.calibration import CannotCalibrate
from lora_ens.data import NO_ANSWER, Example, grouped, is_right
from lora_ens.data.seen import mark, remember, unseen
from lora_ens.data.splitting import folds_of, groups_of
from lora_ens.data.unanswerable import make_unanswerable
from lora_ens.ensemble.answering import Answerer, respond
from lora_ens.ensemble.conditions import LEARNED, in_force
from lora_ens.ensemble.manifest import Manifest
from lora_ens.inference.calibration import AnswerThreshold, Calibration, scores_of
from lora_ens.inference.extractive.reranking import UNTRAINED, Reranker
from lora_ens.inference.prediction import DISTANCE, Prediction
from lora_ens.inference.voting import fit_reranker, pick

logger = logging.getLogger(__name__)

UNANSWERABLE_SHARE, MAX_UNANSWERABLE = 0.5, 400  # to make from the examples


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


def _reranked(
    examples: Sequence[Example], predictions: list[Prediction], answerer: Answerer
) -> Reranker | None:
    """Learn a reranker, and put in `predictions` what one picks that did not see the row."""
    rows = [n for n, example in enumerate(examples) if example.answers != NO_ANSWER]
    learned = rows and fit_reranker(
        [predictions[n] for n in rows], [examples[n] for n in rows], answerer.same
    )
    if not learned:
        return None
    by_row = dict.fromkeys(range(len(examples)), learned.reranker) | dict(zip(rows, learned.held_out))
    picks = [pick(p, answerer.same, by_row[n]) for n, p in enumerate(predictions)]
    for p, own in zip(predictions, picks):
        p.measures.update(own.shares)
    other = [n for n, p in enumerate(predictions) if picks[n].draft.token_ids != p.token_ids]
    for fold in grouped(other, lambda n: id(by_row[n])):
        for n, prediction in zip(fold, answerer.predict([examples[n] for n in fold], by_row[fold[0]])):
            predictions[n] = prediction
    return learned.reranker


def calibrated(manifest: Manifest, examples: list[Example], answerer: Answerer) -> Manifest:
    rows, now = examples, answerer.now
    if extraction := in_force(manifest, now).extraction:
        rows = extraction.gold_windows(answerer.encoder, examples)
        count = min(MAX_UNANSWERABLE, int(UNANSWERABLE_SHARE * len(rows)))
        rows += make_unanswerable(rows, count * extraction.no_answer)
    predictions, reranker = answerer.predict(rows, UNTRAINED if answerer.may_rerank else None), None
    if answerer.may_rerank:
        reranker = _reranked(rows, predictions, answerer)
        now = now | {"choose": LEARNED if reranker else "vote"}
    calibration = Calibration.fit(predictions, rows, answerer.same, now, len(rows) - len(examples))
    if detector := manifest.detector:
        novelty = detector.novelty.calibrated([p.measures[DISTANCE] for p in predictions[: len(examples)]])
        detector = replace(detector, novelty=novelty, precision=now["precision"])
    if manifest.threshold:
        logger.warning("The abstention threshold is dropped. Calibrate with max_error to set another.")
    calibration = replace(calibration, reranker=reranker, seen=remember(examples))
    return replace(
        manifest, calibration=calibration, detector=detector, why_uncalibrated=None, threshold=None
    )


def _rows_to_test(
    manifest: Manifest, examples: list[Example], answerer: Answerer
) -> tuple[Manifest, Score, list[Example]]:
    """A score, and rows that have shaped neither it nor the answers.

    That is `confidence`, unless there is none or its calibrator saw most of the rows. Then it is
    `likelihood`, which needs no fitting. Where calibration also chooses among drafts or windows, or decides
    that there is no answer, it is learned again on one half.
    """
    current = in_force(manifest, answerer.now)
    if (calibration := current.calibration) and calibration.seen:
        new = [examples[index] for index in unseen(examples, calibration.seen)]
        if 2 * len(set(map(mark, new))) > len(set(map(mark, examples))):
            return manifest, "confidence", new
    if not (current.extraction or (calibration and calibration.reranker)):
        return manifest, "likelihood", examples
    folds = folds_of(examples, 2)
    halves = [[example for example, fold in zip(examples, folds) if fold == half] for half in (1, 0)]
    logger.info("Half of these examples serve to learn confidence, and the other half to test the threshold.")
    return calibrated(replace(manifest, threshold=None), halves[0], answerer), "confidence", halves[1]


def with_threshold(
    manifest: Manifest, examples: list[Example], answerer: Answerer, traffic: list[Example], goal: tuple
) -> Manifest:
    """`traffic` is all the rows as they came. `examples` are those that the members were not trained on."""
    max_error, probability, max_new_tokens = goal
    before = manifest.calibration
    manifest, score, examples = _rows_to_test(manifest, examples, answerer)
    if manifest.calibration and manifest.calibration is not before:
        answerer = answerer._replace(now=manifest.calibration.conditions)
    asked = list({own.key: own for own in traffic}.values())
    by_text = {own.key: p for own, p in zip(asked, respond(manifest, asked, answerer))}

    def predictions(rows: Sequence[Example], _: object = None) -> list[Prediction]:
        return [by_text[own.key] for own in rows]

    def outcomes(rows: list[Example]) -> Outcomes:
        right = [is_right(answerer.same, p.answer, own.answers) for p, own in zip(predictions(rows), rows)]
        return Outcomes(scores_of(predictions(rows), score), np.array(right, float), groups_of(rows))

    tested, whole = outcomes(examples), outcomes(traffic)
    if unfamiliar := sum(bool(p.unfamiliar) for p in predictions(examples)):
        logger.info(
            "%d of %d examples are unfamiliar, and abstain at any threshold.", unfamiliar, len(examples)
        )
    if (value := lowest_safe_score(tested, max_error, probability, whole)) is None:
        raise out_of_reach(max(tested, whole, key=lambda own: -own.right.mean()), max_error, probability)
    share, distinct = float(np.mean(tested.scores >= value)), len(set(map(mark, examples)))
    now = answerer.now
    threshold = AnswerThreshold(score, value, max_error, probability, share, distinct, now, max_new_tokens)
    if not in_force(manifest, now).calibration:
        with suppress(CannotCalibrate):
            known = answerer._replace(predict=predictions, may_rerank=False)
            learned = calibrated(replace(manifest, threshold=None), examples, known)
            manifest = replace(learned, detector=manifest.detector)  # as it was in the test
    return replace(manifest, threshold=threshold)
