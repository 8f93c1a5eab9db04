from dataclasses import dataclass
from typing import Literal

from benchmarks import costs
from lora_ens.cli.arguments import run
from lora_ens.data import Columns
from lora_ens.evaluation.table import print_tables


@dataclass(frozen=True)
class CostRun:
    """What to time.

    Args:
        ensemble: A saved ensemble.
        data: A table of labelled examples.
        limit: How many of them to use.
        of: interfaces, precisions, latency, or trust: all that calibration and the detection of shift add.
        backbone: For latency, that of the long request. It must take over 2,000 tokens.
    """

    ensemble: str
    data: str
    limit: int = 64
    of: Literal["interfaces", "precisions", "latency", "trust"] = "interfaces"
    backbone: str = "HuggingFaceTB/SmolLM2-135M"


def main(plan: CostRun, columns: Columns) -> None:
    """Time an ensemble through Python, the server and the command, or at each precision."""
    examples = columns.read(plan.data, labelled=True)
    if plan.of == "interfaces":
        print_tables([costs.interfaces(plan.ensemble, examples, plan.limit)])
    elif plan.of == "latency":
        print_tables([costs.latency(plan.ensemble, plan.backbone, examples[: plan.limit])])
    elif plan.of == "trust":
        print_tables([costs.trust(plan.ensemble, examples[: plan.limit])])
    else:
        print_tables([costs.precisions(plan.ensemble, examples[: plan.limit])])


if __name__ == "__main__":
    run(main)
