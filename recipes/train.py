import shlex
import sys
from pathlib import Path

from benchmarks.training import TrainRun, train_task
from lora_ens.cli.arguments import run
from lora_ens.settings import AdapterSettings, TrainSettings
from tasks.task import Source


def main(source: Source, plan: TrainRun, adapter: AdapterSettings, training: TrainSettings) -> None:
    """Train an ensemble on mutation, arithmetic or squad. If it is stopped, the same command resumes."""
    out = train_task(source, plan, adapter, training)
    print(f"Saved the ensemble in {out}. To evaluate it:\n")
    if (activate := Path(sys.prefix, "bin", "activate")).exists():
        print(f"  source {shlex.quote(str(activate))}")
    print(f"  accelerate launch recipes/eval.py --ensemble {shlex.quote(str(out))}")


if __name__ == "__main__":
    run(main)
