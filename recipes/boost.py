from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.regression import adress, parkinsons
from lora_ens.cli.arguments import run
from lora_ens.settings import Settings


@dataclass(frozen=True)
class BoostRun(Settings):
    """Which experiment to run.

    Args:
        task: parkinsons or adress.
        data: The Parkinson's file (default: downloaded), or the ADReSS folder.
        acoustic: For adress, a table of ID and acoustic features, to use in place of openSMILE's.
        seeds: How many to repeat under. Default: 1 for parkinsons, 5 for adress.
        out: The report goes to a folder of the task's name in here.
    """

    task: Literal["parkinsons", "adress"] = "parkinsons"
    data: str | None = None
    acoustic: str | None = None
    seeds: int | None = None
    out: str = "reports"

    def __post_init__(self) -> None:
        self._number("seeds", 1, whole=True)


def main(plan: BoostRun) -> None:
    """Make the tables and figures of Sarawgi et al., beside their controls."""
    folder = Path(plan.out, plan.task)
    if plan.task == "adress":
        print(f"Report: {adress.run(plan.data, plan.acoustic, plan.seeds, folder)}")
    else:
        print(f"Report: {parkinsons.run(plan.data, plan.seeds, folder)}")


if __name__ == "__main__":
    run(main)
