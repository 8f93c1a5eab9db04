"""`lora-ens eval`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lora_ens.cli.classification import labelled
from lora_ens.cli.loading import Loading, is_boosting, is_classifier
from lora_ens.cli.output import Output, by_target, prints
from lora_ens.data import Columns
from lora_ens.errors import LoraEnsError
from lora_ens.evaluation.folder import ROWS, page_files, require_room
from lora_ens.settings import AnswerSettings, Settings, Spelling, as_list


@dataclass(frozen=True)
class Eval(Settings):
    """What to measure.

    Args:
        model: The folder or Hub id of an ensemble, a classifier or a boosting model.
        data: A table of labelled rows. Those that an ensemble was trained on are left out.
        out: The folder for the report. Default: reports/ and the model's name; none for a boosting model.
        target: For a boosting model, the column of true values, or several as "[a, b]".
    """

    model: str
    data: str
    out: str | None = None
    target: str | list[str] | None = None

    @property
    def folder(self) -> Path:
        return Path(self.out or Path("reports", Path(self.model).resolve().name))


def _language(
    plan: Eval, columns: Columns, settings: dict[str, Any], loading: Loading, output: Output
) -> None:
    out, examples = plan.folder, columns.read(plan.data, labelled=True)
    require_room(out, [ROWS, *page_files(["trust"])])
    ensemble = loading.ensemble(plan.model)

    from lora_ens.evaluation import summary
    from lora_ens.evaluation.grading import evaluate_examples
    from lora_ens.evaluation.report import publish
    from lora_ens.evaluation.table import rendered

    evaluation = evaluate_examples(
        ensemble, ensemble.untrained(examples, **settings), Path(plan.data).name, settings
    )
    if prints():
        evaluation.write(out)
        tables = list(summary.overview(evaluation))
        page = publish(evaluation, out, quiet=True)
        record = {"examples": len(evaluation.rows), "report": str(page)}
        output.show(
            record | {k: v for table in tables for k, v in table.as_dict().items()},
            *map(rendered, tables),
            f"Report: {page}",
        )


def _classifier(plan: Eval, columns: Columns, model: Any, output: Output) -> None:
    from lora_ens.evaluation.classification import Graded

    require_room(plan.folder, page_files(["trust"]))
    graded = Graded(model, *labelled(model, plan.data, columns))
    if prints():
        page = graded.write(plan.folder, f"{Path(plan.model).resolve().name} on {Path(plan.data).name}")
        output.show(graded.figures() | {"report": str(page)}, graded.verdict(), f"Report: {page}")


def _boosting(plan: Eval, spelling: Spelling, output: Output) -> None:
    if not plan.target:
        raise LoraEnsError("Name the column of true values as --target.")
    from lora_ens.cli.regression import Regression
    from lora_ens.evaluation.regression.metrics import nll

    job = Regression(plan.model, plan.data, spelling, as_list(plan.target))
    whole, checked, figures = job.whole(totals=False), {}, {}
    for target, stored in job.stored_as.items():
        if (frame := whole.dropna(subset=target)).empty:
            raise LoraEnsError(f"No row of {plan.data} has a {target}.")
        y, forecast = checked[target] = frame[target].to_numpy(float), job.model.forecast(frame, stored)
        low, high = forecast.interval(0.9)
        figures[target] = {
            "examples": len(y),
            "rmse": ((y - forecast.fused.mean) ** 2).mean() ** 0.5,
            "rmse_of_mean": ((y - job.model.committees_[stored].centre) ** 2).mean() ** 0.5,
            "nll": nll(y, *forecast.fused).mean(),
            "coverage": ((low <= y) & (y <= high)).mean(),
            "width": (high - low).mean(),
        }
    sentence = (
        "RMSE of {name} is {rmse:.4g}, and the training mean's is {rmse_of_mean:.4g}. NLL is {nll:.3f}. "
        "The 90% intervals hold {coverage:.1%} of the targets, and are {width:.4g} wide on average."
    )
    record, lines = by_target(figures), [sentence.format(name=name, **own) for name, own in figures.items()]
    if plan.out:
        from lora_ens.evaluation.regression.report import write_report

        page = write_report(Path(plan.out), f"On {plan.data}.", checked, job.model.importances())
        record, lines = record | {"report": str(page)}, [*lines, f"Report: {page}"]
    output.show(record, *lines)


def main(
    plan: Eval,
    columns: Columns,
    answering: AnswerSettings,
    loading: Loading,
    spelling: Spelling,
    output: Output,
) -> None:
    """Measure accuracy, and how well the model knows when it is wrong."""
    if is_boosting(plan.model):
        _boosting(plan, spelling, output)
    elif is_classifier(plan.model):
        _classifier(plan, columns, loading.classifier(plan.model, answering), output)
    else:
        _language(plan, columns, asdict(answering), loading, output)
