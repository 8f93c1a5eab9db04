from pathlib import Path

from benchmarks.evaluation import EvalRun, evaluate
from lora_ens import use_threads
from lora_ens.cli.arguments import run
from lora_ens.cli.output import prints
from lora_ens.errors import DataUnavailable
from lora_ens.evaluation.folder import ROWS, page_files, require_room
from lora_ens.evaluation.report import publish


def main(plan: EvalRun) -> None:
    """Evaluate every ensemble in adapters/ on the task that its manifest names, and write a report."""
    use_threads(plan.threads)
    for folder in plan.folders():
        out = Path(plan.out, folder.resolve().name)
        require_room(out, [ROWS, *page_files(["ladder", "shift", "trust"])])
        try:
            evaluation = evaluate(folder, plan)
        except DataUnavailable as error:
            if plan.ensemble:
                raise
            print(f"Skipping {folder}. {error}")
            continue
        if prints():
            evaluation.write(out)
            print(f"Report: {publish(evaluation, out)}")


if __name__ == "__main__":
    run(main)
