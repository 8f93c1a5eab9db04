"""`lora-ens boost`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lora_ens.cli.output import Output, by_target
from lora_ens.data import locked, open_table
from lora_ens.data.model_hub import BOOSTING_MODEL, kind_in
from lora_ens.data.tables.sheet import Need, column_key, is_saved_index
from lora_ens.errors import LoraEnsError, listed
from lora_ens.evaluation.folder import page_files, require_room
from lora_ens.settings import Settings, Spelling, as_list

if TYPE_CHECKING:
    import pandas as pd

    from lora_ens.boosting.regressor import UncertaintyBoostingRegressor

logger = logging.getLogger(__name__)

REPORT_FOLDS, SHOWN_FEATURES = 5, 12


@dataclass(frozen=True)
class Boost(Settings):
    """What to learn.

    Args:
        data: A table with a row an example.
        target: The column to predict, or several as "[a, b]".
        ignore: Columns to leave out, as "[a, b]".
        weights: A column of row weights.
        groups: The column that says whose each row is, if one person or thing has several rows.
        modalities: Each modality's columns, in training order. Default: all others, sorted by what they hold.
        learners: By modality: stack, forest, mlp, lstm, audio, text, text_head or {learner: mlp, epochs: 9}.
        categories: Columns to read as categories, although they look like numbers or dates.
        boosting: auto fits residuals where held-out rows gain. The others weight the next learner's rows.
        fusion: How the modalities' predictions are joined.
        seed: Seeds the learners and their splits.
        out: The folder to write. Default: adapters/ and the table's name.
        overwrite: Replace a model there.
        report: A folder for a report on a fifth of the groups, beside the controls. It takes one more fit.
    """

    data: str
    target: str | list[str] | None = None
    ignore: str | list[str] = field(default_factory=list)
    weights: str | None = None
    groups: str | None = None
    modalities: dict[str, list[str] | str] = field(default_factory=dict)
    learners: dict[str, Any] = field(default_factory=dict)
    categories: list[str] = field(default_factory=list)
    boosting: Literal["auto", "uncertainty", "loss", "both", "none"] = "auto"
    fusion: Literal["learned", "mean", "inverse_sigma"] = "learned"
    seed: int = 0
    out: str | None = None
    overwrite: bool = False
    report: str | None = None


def _read(
    plan: Boost, targets: list[str], spelling: Spelling
) -> tuple["pd.DataFrame", dict[str, list[str]], list[str]]:
    """The rows, the modalities, and the columns that were written with percent signs."""
    from lora_ens.boosting.catalogue import TABLE, TEXT, suited_to
    from lora_ens.boosting.features import kind_of
    from lora_ens.cli.regression import values_of

    ignored = set(map(column_key, as_list(plan.ignore)))
    modalities = {
        name: [column for column in as_list(own) if column_key(column) not in ignored]
        for name, own in plan.modalities.items()
    }
    inputs = [column for own in modalities.values() for column in own]
    if both := [target for target in targets if column_key(target) in map(column_key, inputs)]:
        raise LoraEnsError(f"The target {both[0]!r} is also in a modality. Take it out.")
    roles = dict.fromkeys(targets + as_list(plan.weights), "number") | dict.fromkeys(
        as_list(plan.groups), "category"
    )
    named = (*roles, *inputs, *plan.categories, *as_list(plan.ignore))
    sheet = open_table(plan.data, [Need([name]) for name in named], spelling.encoding)
    if not modalities:
        taken = ignored | set(map(column_key, roles))
        inputs = [name for name in sheet.columns if not (column_key(name) in taken or is_saved_index(name))]
    categories = set(map(column_key, plan.categories))
    kinds = {name: "category" if column_key(name) in categories else None for name in inputs}
    values = values_of(sheet, roles | kinds, spelling, totals=False)
    frame = values.fractions()
    if words := [
        name for name in kinds if kind_of(frame[name]) == "category" and suited_to(frame[name]) == TABLE
    ]:
        logger.info("Read as categories: %s.", listed(words))
    if missing := int(frame[targets].isna().all(axis=1).sum()):
        logger.warning("Leaving out %d rows that have no %s.", missing, " or ".join(targets))
    for name in () if modalities else inputs:
        learner = suited_to(frame[name])
        modalities.setdefault({TABLE: "table", TEXT: "text"}.get(learner, name), []).append(name)
    return frame, modalities, values.percent


def _fitted(
    plan: Boost, frame: "pd.DataFrame", modalities: dict[str, list[str]], counted: Any, **settings: Any
) -> "UncertaintyBoostingRegressor":
    """Rows that are not `counted` get weight 0, so that messages number rows as the file does."""
    from lora_ens.boosting.regressor import UncertaintyBoostingRegressor

    targets = as_list(plan.target)
    model = UncertaintyBoostingRegressor(
        modalities, learners=plan.learners, groups=plan.groups, random_state=plan.seed, **settings
    )
    weights = frame[plan.weights].where(counted, 0) if plan.weights else counted
    y = frame[targets if len(targets) > 1 else targets[0]]
    return model.fit(frame.drop(columns=targets), y, sample_weight=weights)


def _report(plan: Boost, frame: "pd.DataFrame", modalities: dict[str, list[str]], folder: Path) -> Path:
    from lora_ens.boosting.learner import fold_numbers
    from lora_ens.data import stream
    from lora_ens.evaluation.regression import summary
    from lora_ens.evaluation.regression.outcomes import Method, Passed, Split, gather, outcomes_of
    from lora_ens.evaluation.regression.report import write_report

    targets = as_list(plan.target)
    rows = frame.dropna(subset=targets, how="all")
    groups = (rows[plan.groups] if plan.groups else rows.index).factorize(use_na_sentinel=False)[0]
    folds = fold_numbers(groups, REPORT_FOLDS, stream("report", plan.seed))
    parts = rows[folds < folds.max()], rows[folds == folds.max()]
    model = _fitted(plan, frame, modalities, frame.index.isin(parts[0].index))
    checked, results = {}, {}
    for target, own in zip(targets, model.committees_):
        train, test = (part.dropna(subset=target) for part in parts)
        if len(test):
            split, passed = Split(train, test, target, plan.groups, plan.seed), Passed.of(model, test, own)
            methods = Method.UNBOOSTED, Method.FUSED, Method.DEFAULT
            results[target] = gather([outcomes_of(split, {"auto": passed}, methods)])
            checked[target] = test[target].to_numpy(float), passed.whole()
    tables = [
        summary.scores(
            f"{name} beside the controls", "Boosting and fusion are the defaults.", own, Method.UNBOOSTED
        )
        for name, own in results.items()
    ]
    figures = {
        "calibration": summary.calibration_figure(results),
        "entropy": summary.entropy_figure(next(iter(results.values())), (Method.UNBOOSTED, Method.DEFAULT)),
    }
    intro = f"Learned from {plan.data}, less {len(parts[1]):,} held-out rows."
    return write_report(folder, intro, checked, model.importances(), tables, figures)


def main(plan: Boost, spelling: Spelling, output: Output) -> None:
    """Train a regressor on a table. `lora-ens predict` then gives new rows a prediction and an interval."""
    if not (targets := as_list(plan.target)):
        raise LoraEnsError("Name the column to predict, as --target or as target in the --config file.")
    out = Path(plan.out or Path("adapters", Path(plan.data).name.partition(".")[0]))
    if kind_in(out) and not (plan.overwrite and kind_in(out) == BOOSTING_MODEL):
        raise LoraEnsError(
            f"{out} already holds a model. Pass another --out or, for a boosting model, --overwrite."
        )
    if plan.report:
        require_room(Path(plan.report), page_files(["predictions", "calibration", "entropy"]))
    frame, modalities, percent = _read(plan, targets, spelling)
    labelled = frame[targets].notna().any(axis=1)
    with locked(out):
        model = _fitted(plan, frame, modalities, labelled, boosting=plan.boosting, fusion=plan.fusion)
        stored_as = dict(zip(targets, model.committees_))
        for name in (stored_as.get(own, own) for own in percent):
            model.scales_[name] = model.scales_[name]._replace(percent=True)
        model.save_pretrained(out)
    used = {stage.name: model.feature_names_in_[stage.columns].tolist() for stage in model.committee_.stages}
    errors = {name: own.held_out_rmse() for name, own in zip(targets, model.committees_.values())}
    record: dict[str, Any] = {"out": str(out), "rows": int(labelled.sum()), "modalities": used}
    record |= by_target({name: {"rmse": ours, "rmse_of_mean": mean} for name, (ours, mean) in errors.items()})
    record["importances"] = importances = model.importances().to_dict()
    shown = [f"{name} {share:.0%}" for name, share in importances.items()]
    if len(shown) > SHOWN_FEATURES:
        shown[SHOWN_FEATURES:] = [f"and {len(shown) - SHOWN_FEATURES} more, which --json lists"]
    lines = [
        f"Saved the model in {out}.",
        *(
            f"Held-out RMSE of {name} is {ours:.4g}; the mean's is {mean:.4g}."
            for name, (ours, mean) in errors.items()
        ),
        f"Features, by importance: {', '.join(shown)}. Leave any out with --ignore.",
    ]
    if plan.report:
        record["report"] = str(_report(plan, frame, used, Path(plan.report)))
        lines.append(f"Report: {record['report']}")
    output.show(record, *lines)
