from dataclasses import dataclass
from pathlib import Path

from benchmarks import manifest_of
from benchmarks.evaluation import task_of
from benchmarks.sizes import compare
from lora_ens import LoraEnsemble
from lora_ens.cli.arguments import run
from lora_ens.evaluation.table import print_tables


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
    ensemble, saved = LoraEnsemble.from_pretrained(plan.ensemble), manifest_of(Path(plan.ensemble))
    reranked = not ensemble.why_no_confidence() and saved["calibration"]["conditions"]["choose"] == "learned"
    print_tables([compare(ensemble, task.tuning[: plan.limit], reranked)])


if __name__ == "__main__":
    run(main)
