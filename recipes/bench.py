from lora_ens.benchmark.speed import SpeedRun, measure
from lora_ens.commandline import run
from lora_ens.report.table import print_tables


def main(plan: SpeedRun) -> None:
    """Time training and answering beside a PEFT loop. Run it on an otherwise idle machine."""
    print_tables([measure(plan)])


if __name__ == "__main__":
    run(main)
