from dataclasses import dataclass
from pathlib import Path

from benchmarks.guarantee import check
from lora_ens.cli.arguments import run
from lora_ens.evaluation.report import publish
from lora_ens.evaluation.rows import Evaluation
from lora_ens.evaluation.summary import comparison
from lora_ens.evaluation.table import print_tables


@dataclass(frozen=True)
class ReportRun:
    """Which stored evaluation to report.

    Args:
        rows: The folder that eval.py wrote, such as reports/squad.
        against: Another such folder. Prints the paired differences instead of writing a report.
        splits: Instead, test the abstention guarantee on this many random splits of the rows.
    """

    rows: str
    against: str | None = None
    splits: int = 0


def main(plan: ReportRun) -> None:
    """Redo an evaluation's tables, figures and page from its stored rows, without the model."""
    evaluation = Evaluation.read(Path(plan.rows))
    if plan.against:
        print_tables([comparison(evaluation, Evaluation.read(Path(plan.against)))])
    elif plan.splits > 0:
        print_tables([check(evaluation.select(None), plan.splits)])
    else:
        print(f"Report: {publish(evaluation, Path(plan.rows))}")


if __name__ == "__main__":
    run(main)
