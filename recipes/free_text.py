from dataclasses import dataclass

import numpy as np

from lora_ens import LoraEnsemble, Prediction
from lora_ens.cli.arguments import run
from lora_ens.data import Columns, digest, is_right
from lora_ens.data.matching import Match, matcher
from lora_ens.evaluation import metrics
from lora_ens.evaluation.table import Cell, Table, paired_cells, print_tables

GRADES: dict[str, Match] = {"same meaning": "semantic", "word F1 of 0.8": 0.8}


@dataclass(frozen=True)
class FreeTextRun:
    """What to compare.

    Args:
        ensemble: A saved ensemble.
        data: A table of labelled examples. Those that it was trained on are left out.
        limit: How many of the others to use, from the end.
    """

    ensemble: str
    data: str
    limit: int = 200


def main(plan: FreeTextRun, columns: Columns) -> None:
    """Compare semantic entropy with likelihood, for the ensemble and for one member."""
    ensemble = LoraEnsemble.from_pretrained(plan.ensemble, match="semantic")
    examples = ensemble.untrained(columns.read(plan.data, labelled=True))[-plan.limit :]
    together = ensemble.predict(examples)
    alone, sampled = [p.drafts[0] for p in together], ensemble.predict(examples, estimator="single_sampled")

    def of(predictions: list[Prediction], measure: str) -> np.ndarray:
        return np.array([p.measures[measure] for p in predictions])

    scores = {
        "ensemble: likelihood": (together, of(together, "log_likelihood")),
        "ensemble: likelihood by token": (together, of(together, "token_log_likelihood")),
        "ensemble: semantic entropy": (together, -of(together, "semantic_entropy")),
        "one member: likelihood": (alone, of(alone, "log_likelihood")),
        "one member: semantic entropy of ten samples": (alone, -of(sampled, "semantic_entropy")),
    }
    counts = metrics.resamples([digest(own.group) for own in examples])
    for grade, match in GRADES.items():
        rows: list[list[Cell]] = []
        first = None
        for name, (found, trust) in scores.items():
            right = np.array([is_right(matcher(match), p.answer, e.answers) for p, e in zip(found, examples)])
            figures = [metrics.auroc(trust, right.astype(float), counts)]
            first = first or figures
            rows.append([name, f"{right.mean():.3f}", *paired_cells(figures, first)])
        title, note = (
            f"{len(examples):,} prompts, right by {grade}",
            "Differences are paired, with 95% intervals.",
        )
        print_tables([Table(title, note, ["score", "right", "AUROC", "difference"], rows)])


if __name__ == "__main__":
    run(main)
