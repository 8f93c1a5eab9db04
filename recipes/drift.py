from dataclasses import dataclass
from itertools import batched

from benchmarks.costs import serving
from lora_ens.cli.arguments import run
from lora_ens.data import Columns, sample

AT_ONCE = 20


@dataclass(frozen=True)
class DriftRun:
    """What to send.

    Args:
        model: A saved ensemble or classifier.
        familiar: A table of prompts like those that it was trained on.
        foreign: A table of prompts from another domain.
    """

    model: str
    familiar: str
    foreign: str


def main(plan: DriftRun, columns: Columns) -> None:
    """Send a server familiar prompts in random order, then foreign ones, and see when it reports drift."""
    with serving(plan.model) as call:
        for path in (plan.familiar, plan.foreign):
            sent, drifted = 0, False
            for some in batched(sample(columns.read(path, labelled=False), None, "traffic"), AT_ONCE):
                call("predict", prompts=[{"prompt": own.prompt, "context": own.context} for own in some])
                sent += len(some)
                if drifted := call("health")["drifted"]:
                    break
            print(f"{path}: {'drift after' if drifted else 'no drift in'} {sent:,} prompts")


if __name__ == "__main__":
    run(main)
