from benchmarks.sweep import LeverRun, compare
from lora_ens.cli.arguments import run
from lora_ens.evaluation.table import print_tables
from tasks.task import Source


def main(source: Source, plan: LeverRun) -> None:
    """Show what each change of settings does to accuracy and AURC on a task's tuning part."""
    print_tables([compare(source, plan)])


if __name__ == "__main__":
    run(main)
