"""The paper's three tasks, and one for any table."""

from lora_ens.errors import LoraEnsError
from tasks import arithmetic, mutation, squad, table
from tasks.task import Source, Task

TASKS = {"mutation": mutation.load, "arithmetic": arithmetic.load, "squad": squad.load, "table": table.load}


def load_task(source: Source) -> Task:
    if source.task not in TASKS:
        raise LoraEnsError(f"There is no task {source.task!r}; choose from {', '.join(TASKS)}.")
    return TASKS[source.task](source)
