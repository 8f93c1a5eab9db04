from lora_ens.benchmark.levers import LeverRun, compare
from lora_ens.commandline import run
from lora_ens.report.table import print_tables
from lora_ens.tasks.task import Source


def main(source: Source, plan: LeverRun) -> None:
    """Show what each change of settings does to accuracy and AURC on a task's tuning part."""
    print_tables([compare(source, plan)])


if __name__ == "__main__":
    run(main)
