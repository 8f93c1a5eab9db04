"""The tables of an evaluation."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from lora_ens.data import grouped
from lora_ens.errors import LoraEnsError
from lora_ens.evaluation.fields import by_field
from lora_ens.evaluation.metrics import Estimate, aurc, auroc, brier, centred_ece, mean, prr
from lora_ens.evaluation.rows import TEN_SAMPLES, Evaluation
from lora_ens.evaluation.statistics import (
    Sides,
    Statistic,
    average,
    calibrated,
    paper_estimators,
    ranking,
    shifts,
)
from lora_ens.evaluation.table import Cell, Table
from lora_ens.inference.prediction import LOG_SHARE, SHARE

SIDES = ["ensemble", "single", "difference"]
SHIFT_HEADLINES = ("answer_confidence", "distance", "answerable", "disagreement")
MAX_KINDS = 5


def tables(evaluation: Evaluation) -> Iterator[Table]:
    held_out = Sides(evaluation.select(None))
    yield from overview(evaluation)
    yield from _by_kind(held_out)
    yield from _by_measure(held_out)
    if evaluation.ladder:
        yield _estimators(evaluation)
    if evaluation.steps:
        yield _confidence_by_step(evaluation)
        yield from _shift(evaluation, ["answer_confidence", *_scores(held_out)[1:]])


def overview(evaluation: Evaluation) -> Iterator[Table]:
    sides = Sides(evaluation.select(None))
    yield _headline(evaluation, sides)
    if any(row.chosen.fields for row in sides.rows):
        yield by_field(sides.rows)
    answers = sides.ensemble
    rows: list[list[Cell]] = []
    if sides.rows[0].chosen.choice_probability is not None:
        commonest = Counter(row.golds[0] for row in sides.rows).most_common(1)[0][0]
        always = np.array([commonest in row.golds for row in sides.rows])
        rows.append(["exact match of the majority class", Estimate.of(mean(always, sides.counts))])
        rows.append(
            [
                "ECE of the choice's probability",
                Estimate.of(answers.rate(centred_ece, answers.values("choice_probability"))),
            ]
        )
    for label, name in (("unfamiliar", "unfamiliar"), ("no answer", "no_answer")):
        if getattr(sides.rows[0].chosen, name) is not None:
            rows.append([label, Estimate.of(answers.mean(name))])
    if all(row.chosen.abstain is not None for row in sides.rows):
        accepted = 1 - answers.values("abstain")
        rows.append(["answered", Estimate.of(mean(accepted, sides.counts))])
        rows.append(["wrong among those", Estimate.of(mean(1 - answers.right, sides.counts * accepted))])
    if rows:
        yield Table("Choices and abstention", "", ["", "ensemble"], rows)


def _grades(evaluation: Evaluation) -> dict[str, str]:
    """Word F1 means something only under SQuAD's normalisation."""
    return {"exact match": "right"} | ({"F1": "f1"} if evaluation.about["match"] == "squad" else {})


def _scores(sides: Sides) -> list[str]:
    """Those that a member alone has too."""
    return ["confidence", *(own for own in sides.rows[0].chosen.measures if own not in (SHARE, LOG_SHARE))]


def _headline_statistics(evaluation: Evaluation) -> dict[str, Statistic]:
    means = _grades(evaluation) | {name: name for name in ("likelihood", "disagreement", "confidence")}
    return {label: average(name) for label, name in means.items()} | {
        "AUROC of confidence": ranking(auroc, "confidence"),
        "AURC of confidence": ranking(aurc, "confidence"),
        "PRR of confidence": ranking(prr, "confidence"),
        "ECE of confidence": calibrated(centred_ece, "confidence"),
        "Brier of confidence": calibrated(brier, "confidence"),
    }


def _headline(evaluation: Evaluation, sides: Sides) -> Table:
    about = evaluation.about
    note = (
        "Single is the mean over members, each answering alone with a calibrator of its own. Brackets are "
        "95% bootstrap intervals, by passage; differences are paired. Lower AURC, ECE and Brier are better."
    )
    if about["why_no_confidence"]:
        note += f" There is no confidence. {about['why_no_confidence']}"
    rows: list[list[Cell]] = [
        [label, *sides.both(own)] for label, own in _headline_statistics(evaluation).items()
    ]
    risk = ranking(aurc, "confidence")
    with np.errstate(invalid="ignore", divide="ignore"):  # members may never be wrong
        rows.append(
            ["AURC, relative to single", "", "", Estimate.of(risk(sides.ensemble) / sides.single(risk) - 1)]
        )
    title = f"{about['task']}: answers to {len(sides.rows):,} {about['settings']['part']} questions"
    return Table(title, note, ["", *SIDES], rows)


def _by_kind(sides: Sides) -> Iterator[Table]:
    kinds = sorted(grouped(sides.rows, lambda row: row.kind), key=lambda own: own[0].kind)
    if 1 < len(kinds) <= MAX_KINDS:
        rows: list[list[Cell]] = [
            [own[0].kind, len(own), *Sides(own).both(average("right"))] for own in kinds
        ]
        yield Table("Exact match by kind of question", "Greedy answers.", ["kind", "questions", *SIDES], rows)


def _by_measure(sides: Sides) -> Iterator[Table]:
    ranked = (
        "Telling right answers from wrong ones. A single model has no disagreement, so is at chance there."
    )
    folded = "Each measure but confidence is calibrated alone, on the other four of five folds of these rows."
    for label, metric, statistic, note in [
        ("AUROC", auroc, ranking, ranked),
        ("AURC", aurc, ranking, ranked),
        ("PRR", prr, ranking, ranked),
        ("ECE", centred_ece, calibrated, folded),
        ("Brier", brier, calibrated, folded),
    ]:
        rows: list[list[Cell]] = [[name, *sides.both(statistic(metric, name))] for name in _scores(sides)]
        yield Table(f"{label} by measure", note, ["measure", *SIDES], rows, detail=label != "AUROC")


def _estimators(evaluation: Evaluation) -> Table:
    columns = _grades(evaluation) | {"likelihood": "likelihood", "disagreement": "disagreement"}
    rows: list[list[Cell]] = [
        [step, len(evaluation.select(step, TEN_SAMPLES)), estimator, *values]
        for step in evaluation.ladder
        for estimator, values in paper_estimators(evaluation, step, list(columns.values())).items()
    ]
    note = f"Answers are sampled at temperature 1, as in the paper. {evaluation.about['note']}"
    return Table(
        "The three estimators along the ladder", note, ["step", "questions", "estimator", *columns], rows
    )


def _confidence_by_step(evaluation: Evaluation) -> Table:
    rows: list[list[Cell]] = []
    for step in evaluation.steps:
        sides = Sides(evaluation.select(step))
        right, confidence = sides.both(average("right")), sides.both(average("confidence"))
        ours = sides.ensemble
        believed = np.mean(ours.values("answer_confidence") > 0.5)
        flagged = ours.values("unfamiliar").mean()
        shares = ["" if np.isnan(own) else f"{own:.0%}" for own in (believed, flagged)]
        rows.append([step, right[0], confidence[0], right[1], confidence[1], *shares])
    by_side = [f"{side}: {name}" for side in SIDES[:2] for name in ("exact match", "confidence")]
    header = ["step", *by_side, "answered above 0.5", "unfamiliar"]
    note = 'Greedy answers. Where a passage has no answer, "no answer" is the right one.'
    return Table("Confidence beside accuracy along the ladder", note, header, rows)


def _shift(evaluation: Evaluation, scores: list[str]) -> Iterator[Table]:
    rows: list[list[Cell]] = [
        [step, name, *sides.both(ranking(auroc, name, is_familiar))]
        for step, sides, is_familiar in shifts(evaluation)
        for name in scores
    ]
    if not rows:
        return
    note = (
        f"AUROC for telling a step's questions from those of the step {evaluation.about['familiar']!r} or, "
        'off the ladder, the held-out ones. answer_confidence is confidence, with 0 for "no answer".'
    )
    header = ["step", "measure", *SIDES]
    yield Table("Noticing the shift", note, header, [row for row in rows if row[1] in SHIFT_HEADLINES])
    yield Table("Noticing the shift, by every measure", note, header, rows, detail=True)


def comparison(evaluation: Evaluation, other: Evaluation) -> Table:
    """Two ensembles on the same held-out questions, with paired intervals."""
    ours, theirs = Sides(evaluation.select(None)), Sides(other.select(None))
    if sorted((row.group, row.prompt) for row in ours.rows) != sorted(
        (row.group, row.prompt) for row in theirs.rows
    ):
        raise LoraEnsError(
            "The two evaluations hold different questions. Give both the same task, part and limit."
        )
    rows: list[list[Cell]] = []
    for label, statistic in _headline_statistics(evaluation).items():
        one, two = statistic(ours.ensemble), statistic(theirs.ensemble)
        rows.append([label, *map(Estimate.of, (one, two, one - two))])
    return Table(
        "Against the other evaluation", "Differences are paired.", ["", "this", "other", "difference"], rows
    )
