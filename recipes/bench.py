from dataclasses import replace
from pathlib import Path

from benchmarks.regression import scale
from benchmarks.regression.peers import PeerRun, compare
from benchmarks.speed.comparison import SpeedRun, measure
from lora_ens.cli.arguments import run
from lora_ens.evaluation.table import print_tables


def main(plan: SpeedRun, peers: PeerRun) -> None:
    """Time training and answering beside PEFT, then compare boosting with its peers."""
    if plan.tasks:
        nested = plan.data and Path(plan.data, "squad").is_dir()
        for table in measure(replace(plan, data=f"{plan.data}/squad") if nested else plan):
            print_tables([table])
    if peers.sizes or "shapes" in plan.tasks:
        print_tables([scale.measure(peers.sizes or scale.ROWS)])
    print_tables(compare(peers, plan.data, plan.backbone))


if __name__ == "__main__":
    run(main)
