"""`lora-ens boost`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lora_ens.cli.output import Output
from lora_ens.data import locked, open_table
from lora_ens.data.model_hub import BOOSTING_MODEL
from lora_ens.data.tables.sheet import Need, column_key, is_saved_index
from lora_ens.errors import LoraEnsError, listed
from lora_ens.evaluation.folder import page_files, require_room
from lora_ens.settings import Settings, Spelling

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

REPORT_FOLDS = 5


@dataclass(frozen=True)
class Boost(Settings):
    """What to learn.

    Args:
        data: A table with a row an example.
        target: The column to predict.
        groups: The column that says whose each row is, if one person or thing has several rows.
        modalities: Each modality's columns, in training order. Default: all others, sorted by what they hold.
        learners: By modality: forest, mlp, lstm, audio, text or text_head, or {learner: forest, trees: 500}.
        categories: Columns to read as categories, although they look like numbers or dates.
        boosting: What weights the next learner's rows.
        fusion: How the modalities' predictions are joined.
        seed: Seeds the learners and their splits.
        out: The folder to write. Default: adapters/ and the table's name.
        overwrite: Replace a model there.
        report: A folder for a report on a fifth of the groups, beside the controls. It takes two more fits.
    """

    data: str
    target: str | None = None
    groups: str | None = None
    modalities: dict[str, list[str] | str] = field(default_factory=dict)
    learners: dict[str, Any] = field(default_factory=dict)
    categories: list[str] = field(default_factory=list)
    boosting: Literal["uncertainty", "loss", "both", "none"] = "uncertainty"
    fusion: Literal["learned", "mean", "inverse_sigma"] = "learned"
    seed: int = 0
    out: str | None = None
    overwrite: bool = False
    report: str | None = None


def _read(
    plan: Boost, target: str, spelling: Spelling
) -> tuple["pd.DataFrame", dict[str, list[str]], list[str]]:
    """The labelled rows, the modalities, and the columns that were written with percent signs."""
    from lora_ens.boosting.catalogue import suited_to
    from lora_ens.boosting.features import kind_of
    from lora_ens.cli.regression import values_of

    modalities = {name: [own] if isinstance(own, str) else own for name, own in plan.modalities.items()}
    inputs = [column for own in modalities.values() for column in own]
    if column_key(target) in map(column_key, inputs):
        raise LoraEnsError(f"The target {target!r} is also in a modality. Take it out.")
    roles = {target: "number"} | ({plan.groups: "category"} if plan.groups else {})
    sheet = open_table(
        plan.data, [Need([name]) for name in (*roles, *inputs, *plan.categories)], spelling.encoding
    )
    if not modalities:
        taken = set(map(column_key, roles))
        inputs = [name for name in sheet.columns if not (column_key(name) in taken or is_saved_index(name))]
    categories = set(map(column_key, plan.categories))
    kinds = {name: "category" if column_key(name) in categories else None for name in inputs}
    values = values_of(sheet, roles | kinds, spelling, totals=False)
    frame = values.fractions()
    if words := [
        name for name in kinds if kind_of(frame[name]) == "category" and suited_to(frame[name]) == "forest"
    ]:
        logger.info("Read as categories: %s.", listed(words))
    if missing := int(frame[target].isna().sum()):
        logger.warning("Leaving out %d rows that have no %s.", missing, target)
    for name in () if modalities else inputs:
        learner = suited_to(frame[name])
        modalities.setdefault({"forest": "table", "text": "text"}.get(learner, name), []).append(name)
    return frame.dropna(subset=target), modalities, values.percent


def _report(
    plan: Boost, frame: "pd.DataFrame", target: str, modalities: dict[str, list[str]], folder: Path
) -> Path:
    from lora_ens.boosting.learner import fold_numbers
    from lora_ens.data import stream
    from lora_ens.evaluation.page import write_page
    from lora_ens.evaluation.regression import summary
    from lora_ens.evaluation.regression.outcomes import Method, Split, gather, our_methods

    groups = (frame[plan.groups] if plan.groups else frame.index).factorize()[0]
    folds = fold_numbers(groups, REPORT_FOLDS, stream("report", plan.seed))
    split = Split(frame[folds < folds.max()], frame[folds == folds.max()], target, plan.groups, plan.seed)
    results = gather([our_methods(split, modalities, [Method.UNBOOSTED, Method.DEFAULT], plan.learners)])
    table = summary.scores(
        f"{len(split.test):,} held-out rows",
        "Boosting and fusion are the defaults.",
        results,
        Method.UNBOOSTED,
    )
    figures = {
        "calibration": summary.calibration_figure({"Calibration": results}),
        "entropy": summary.entropy_figure(results, (Method.UNBOOSTED, Method.DEFAULT)),
    }
    return write_page(
        folder, title=target, intro=f"Learned from {plan.data}.", figures=figures, tables=[table]
    )


def main(plan: Boost, spelling: Spelling, output: Output) -> None:
    """Train a regressor on a table. `lora-ens predict` then gives new rows a prediction and an interval."""
    if not (target := plan.target):
        raise LoraEnsError("Name the column to predict, as --target or as target in the --config file.")
    out = Path(plan.out or Path("adapters", Path(plan.data).name.partition(".")[0]))
    if (out / "ensemble.json").exists() or ((out / BOOSTING_MODEL).exists() and not plan.overwrite):
        raise LoraEnsError(
            f"{out} already holds a model. Pass another --out or, for a boosting model, --overwrite."
        )
    if plan.report:
        require_room(Path(plan.report), page_files(["calibration", "entropy"]))
    frame, modalities, percent = _read(plan, target, spelling)

    from lora_ens.boosting.regressor import TARGET, UncertaintyBoostingRegressor

    settings: dict[str, Any] = {
        name: getattr(plan, name) for name in ("learners", "boosting", "fusion", "groups")
    }
    with locked(out):
        model = UncertaintyBoostingRegressor(modalities, random_state=plan.seed, **settings)
        model.fit(frame.drop(columns=target), frame[target])
        for name in (TARGET if own == target else own for own in percent):
            model.scales_[name] = model.scales_[name]._replace(percent=True)
        model.save_pretrained(out)
    used = {stage.name: model.feature_names_in_[stage.columns].tolist() for stage in model.committee_.stages}
    ours, mean = model.committee_.held_out_rmse()
    record = {
        "out": str(out),
        "rows": len(frame),
        "modalities": used,
        "rmse": ours,
        "rmse_of_mean": mean,
    }
    lines = [f"Saved the model in {out}. Held-out RMSE is {ours:.4g}; the mean's is {mean:.4g}."]
    if plan.report:
        record["report"] = str(_report(plan, frame, target, used, Path(plan.report)))
        lines.append(f"Report: {record['report']}")
    output.show(record, *lines)
