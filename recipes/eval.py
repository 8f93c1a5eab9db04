from pathlib import Path

from lora_ens.benchmark.evaluate import EvalRun, evaluate
from lora_ens.benchmark.publish import publish
from lora_ens.commandline import run
from lora_ens.errors import DataUnavailable
from lora_ens.language import processes
from lora_ens.report.folder import ROWS, page_files, require_room


def main(plan: EvalRun) -> None:
    """Evaluate every ensemble in adapters/ on the task that its manifest names, and write a report."""
    processes.use_threads(plan.threads)
    for folder in plan.folders():
        out = Path(plan.out, folder.resolve().name)
        require_room(out, [ROWS, *page_files(["ladder", "trust"])])
        try:
            evaluation = evaluate(folder, plan)
        except DataUnavailable as error:
            if plan.ensemble:
                raise
            print(f"Skipping {folder}. {error}")
            continue
        if processes.is_main():
            evaluation.write(out)
            print(f"Report: {publish(evaluation, out)}")


if __name__ == "__main__":
    run(main)
