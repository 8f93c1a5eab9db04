from dataclasses import dataclass
from pathlib import Path

from benchmarks.regression.active import compare
from lora_ens.cli.arguments import run
from lora_ens.evaluation.table import print_tables


@dataclass(frozen=True)
class ActiveRun:
    """The experiment.

    Args:
        data: A table whose last column is the target.
        seeds: How many random splits to repeat it on.
        rounds: Rounds of labelling, after a first random batch.
        k: Rows in each batch.
    """

    data: str
    seeds: int = 10
    rounds: int = 4
    k: int = 50


def main(plan: ActiveRun) -> None:
    """Compare `select` with random choice, for a boosting model."""
    print_tables([compare(Path(plan.data), plan.seeds, plan.rounds, plan.k)])


if __name__ == "__main__":
    run(main)
