from dataclasses import dataclass
from pathlib import Path

from lora_ens import LoraEnsemble
from lora_ens.benchmark.evaluate import task_of
from lora_ens.benchmark.sizes import compare
from lora_ens.commandline import run
from lora_ens.report.table import print_tables


@dataclass(frozen=True)
class SizeRun:
    """What to compare.

    Args:
        ensemble: One that train.py made.
        limit: Questions of its task's tuning part.
        data: Where the task's files are now, if they have moved.
    """

    ensemble: str
    limit: int = 1000
    data: str | None = None


def main(plan: SizeRun) -> None:
    """Show the gain from 1, 3, 5 and 10 members, and compare the vote with the likeliest answer."""
    _, task = task_of(Path(plan.ensemble), data=plan.data)
    print_tables([compare(LoraEnsemble.from_pretrained(plan.ensemble), task.tuning[: plan.limit])])


if __name__ == "__main__":
    run(main)
