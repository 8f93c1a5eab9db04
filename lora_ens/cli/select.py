"""`lora-ens select`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from lora_ens.cli.classification import table_for
from lora_ens.cli.loading import Loading, is_boosting, is_classifier
from lora_ens.cli.output import Output, prints
from lora_ens.data import Columns, Sheet
from lora_ens.data.tables.writing import require_output, write_table
from lora_ens.errors import LoraEnsError
from lora_ens.settings import AnswerSettings, Settings, Spelling


@dataclass(frozen=True)
class Select(Settings):
    """What to pick from.

    Args:
        model: The folder or Hub id of an ensemble, a classifier or a boosting model.
        data: A table of unlabelled rows.
        k: How many to pick.
        out: The file to write them to, the most doubtful first.
    """

    model: str
    data: str
    k: int = 50
    out: str = "selected.csv"

    def __post_init__(self) -> None:
        self._number("k", 1, whole=True)


def _require_new(out: Path, sheet: Sheet) -> None:
    require_output(out, sheet)
    if out.exists():  # it may have been labelled since
        raise LoraEnsError(f"{out} exists already. Write to another file, or delete it.")


def main(
    plan: Select,
    columns: Columns,
    answering: AnswerSettings,
    loading: Loading,
    spelling: Spelling,
    output: Output,
) -> None:
    """Pick the rows most worth labelling, without near-duplicates."""
    out = Path(plan.out)
    if is_boosting(plan.model):
        from lora_ens.cli.regression import Regression

        job = Regression(plan.model, plan.data, spelling)
        _require_new(out, sheet := job.sheet)
        picked = job.model.select(job.whole(), plan.k)
    elif is_classifier(plan.model):
        table = table_for(model := loading.classifier(plan.model, answering), plan.data, columns)
        _require_new(out, sheet := table.sheet)
        picked = model.select(table.texts(), plan.k)
    else:
        _require_new(out, sheet := columns.open(plan.data, labelled=False))
        examples = list(columns.examples(sheet, labelled=False))
        picked = loading.ensemble(plan.model).select(examples, plan.k, **asdict(answering))
    wanted = set(picked)
    rows = {index: row for index, row in enumerate(sheet.rows()) if index in wanted}
    if prints():
        write_table(out, sheet.columns, lambda: (rows[index] for index in picked))
    output.show({"out": plan.out, "rows": picked}, f"Wrote {len(picked):,} of {sheet.size:,} rows to {out}.")
