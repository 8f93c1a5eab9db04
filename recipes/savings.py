from dataclasses import dataclass
from time import process_time
from typing import Any

import numpy as np

from lora_ens import LoraEnsemble
from lora_ens.cli.arguments import run
from lora_ens.data import Columns, digest, is_right
from lora_ens.data.matching import matcher
from lora_ens.evaluation import metrics
from lora_ens.evaluation.table import Cell, Table, paired_cells, print_tables
from tasks import load_task
from tasks.task import Source


@dataclass(frozen=True)
class SavingsRun:
    """What to compare.

    Args:
        ensemble: A saved ensemble.
        savings: Each is a precision or settings of predict, such as {precision: w8a8, adaptive: true}.
            The first is the baseline.
        rows: A table of labelled examples. Default: the task's tuning part.
        limit: How many of them to use.
    """

    ensemble: str
    savings: list[dict[str, Any]]
    rows: str | None = None
    limit: int = 500


def main(plan: SavingsRun, source: Source, columns: Columns) -> None:
    """Show what each way of answering costs in accuracy and AURC, on the same members and prompts."""
    examples = (columns.read(plan.rows, labelled=True) if plan.rows else load_task(source).tuning)[
        : plan.limit
    ]
    counts, rows, first = metrics.resamples([digest(own.group) for own in examples]), list[list[Cell]](), None
    for saving in plan.savings:
        settings = {"precision": "fp32"} | saving
        ensemble = LoraEnsemble.from_pretrained(plan.ensemble, precision=settings.pop("precision"))  # type: ignore[arg-type]
        began = process_time()
        found = ensemble.predict(examples, **{"choose": "vote"} | settings)
        seconds, same = process_time() - began, matcher(ensemble.match)
        right = np.array([is_right(same, p.answer, own.answers) for p, own in zip(found, examples)], float)
        trust, answers = np.array([p.likelihood for p in found]), np.array([p.answer for p in found])
        figures = [metrics.mean(right, counts), metrics.aurc(trust, right, counts)]
        first = first or (figures, answers)
        label = ", ".join(f"{name} {value}" for name, value in saving.items()) or "none"
        asked, kept = np.mean([len(p.drafts) for p in found]), np.mean(answers == first[1])
        rows.append(
            [label, *paired_cells(figures, first[0]), f"{kept:.1%}", f"{asked:.1f}", f"{seconds:.0f} s"]
        )
    header = [
        "saving",
        "exact match",
        "difference",
        "AURC",
        "difference",
        "same answer",
        "members",
        "CPU time",
    ]
    note = "Members vote, and answers are ranked by likelihood. Differences are paired, with 95% intervals."
    print_tables([Table(f"{len(examples):,} prompts", note, header, rows)])


if __name__ == "__main__":
    run(main)
