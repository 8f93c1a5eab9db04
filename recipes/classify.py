from benchmarks.classification import intents, larger, memory
from benchmarks.classification.plan import ClassifierRun
from lora_ens.cli.arguments import run
from lora_ens.evaluation.table import print_tables

EXPERIMENTS = {
    "banking77": intents.ten_a_class,
    "clinc150": intents.ten_a_class,
    "label_issues": intents.flipped_labels,
    "select": intents.selecting,
    "speed": intents.speed,
    "memory": memory.measure,
    "emotions": larger.emotions,
    "judged": larger.judged,
}


def main(plan: ClassifierRun) -> None:
    """Compare the classifier with SetFit, frozen embeddings, MAPIE and cleanlab."""
    for name in plan.tasks:
        print_tables([EXPERIMENTS[name](plan, name)])


if __name__ == "__main__":
    run(main)
