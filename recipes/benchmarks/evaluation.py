"""Run a saved ensemble over its task's held-out questions and ladder."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from benchmarks import manifest_of
from lora_ens import LoraEnsemble
from lora_ens.confidence.calibration import CannotCalibrate
from lora_ens.data import Example
from lora_ens.errors import DataUnavailable, LoraEnsError
from lora_ens.evaluation.grading import answer_rows, describe_run
from lora_ens.evaluation.rows import GREEDY, SAMPLED, TEN_SAMPLES, Evaluation
from lora_ens.settings import Choice, Settings
from tasks import load_task
from tasks.task import Source, Task

logger = logging.getLogger("lora_ens.recipes")

MIN_STEP = 25  # all of mutation's familiar prompts


@dataclass(frozen=True)
class EvalRun(Settings):
    """What to evaluate.

    Args:
        ensemble: An ensemble's folder. Default: every one in adapters/.
        out: Each ensemble's rows and report go to a folder of its name in here.
        limit: Held-out questions to answer greedily.
        step_limit: Questions at each step of the ladder; 0 skips it. Default: a quarter of limit in all,
            but at least 25 a step.
        sample_limit: Of those, how many also get the paper's sampled answers. Default: all.
        steps: The steps and other shifts to run, beside the familiar one. Default: all.
        part: The held-out part to use. Choose settings on tuning, and report on test.
        members: Use only the first so many members.
        choose: How the greedy answer is chosen. Default: as in predict.
        data: Where the task's files are now, if they have moved.
        trivia: For arithmetic's last step, an NQ-open JSON Lines file.
        seed: Seeds the samples.
        batch_tokens: Most tokens whose keys and values are held at once.
        threads: CPU threads. Default: one a core.
    """

    ensemble: str | None = None
    out: str = "reports"
    limit: int = 1000
    step_limit: int | None = None
    sample_limit: int | None = None
    steps: list[str | int] | None = None
    part: Literal["test", "tuning"] = "test"
    members: int | None = None
    choose: Choice | None = None
    data: str | None = None
    trivia: str | None = None
    seed: int = 0
    batch_tokens: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        self._number("limit", 1, whole=True)
        for name, least in (("step_limit", 0), ("sample_limit", 0), ("members", 1), ("threads", 1)):
            self._number(name, least, whole=True)

    def folders(self) -> list[Path]:
        found = [Path(self.ensemble)] if self.ensemble else sorted(Path("adapters").glob("*/"))
        if folders := [folder for folder in found if (folder / "ensemble.json").is_file()]:
            return folders
        raise LoraEnsError(
            f"There is no finished ensemble in {self.ensemble or 'adapters/'}. "
            "Train one with: make train-adapters TASK=mutation"
        )


def task_of(folder: Path, **moved: str | None) -> tuple[Source, Task]:
    """The task that an ensemble's manifest names. `moved` gives its files' new places."""
    saved = manifest_of(folder)["source"] or {}
    if "task" not in saved:
        raise DataUnavailable("It was not trained on one of the benchmark's tasks.")
    source = Source().updated(**saved | {name: path for name, path in moved.items() if path})
    return source, load_task(source)


def evaluate(folder: Path, run: EvalRun) -> Evaluation:
    source, task = task_of(folder, data=run.data, trivia=run.trivia)
    questions, ladder = getattr(task, run.part)[: run.limit], _ladder(task, run)
    if not questions:
        raise DataUnavailable(f"Its data is too small to have a {run.part} part.")
    ensemble = LoraEnsemble.from_pretrained(folder)
    ensemble = ensemble.with_members(ensemble.members[: run.members])
    settings: dict = {"choose": run.choose, "seed": run.seed, "batch_tokens": run.batch_tokens}
    if (why := ensemble.why_no_confidence(**settings)) and task.calibration:
        logger.info("Calibrating for this evaluation. %s", why)
        try:
            why = ensemble.calibrate(task.calibration, **settings).why_no_confidence(**settings)
        except CannotCalibrate as error:
            why = str(error)

    on_ladder = [(step, example) for step, examples in ladder.items() for example in examples]
    rows = answer_rows(ensemble, [(None, example) for example in questions] + on_ladder, GREEDY, settings)
    sampled = [
        (step, e) for step, own in ladder.items() if step in task.ladder for e in own[: run.sample_limit]
    ]
    for decoding in (SAMPLED, TEN_SAMPLES) if sampled else ():
        rows += answer_rows(ensemble, sampled, decoding, settings)
    about = describe_run(ensemble, source.task, task.note, why, asdict(run))
    about |= {"training_examples": len(task.training), "familiar": task.familiar}
    return Evaluation(about | {"other_shifts": [step for step in ladder if step not in task.ladder]}, rows)


def _ladder(task: Task, run: EvalRun) -> dict[str, list[Example]]:
    every = task.ladder | task.shifts.get(run.part, {})
    steps = {task.familiar, *map(str, every if run.steps is None else run.steps)}
    if unknown := steps - {task.familiar, *every}:
        raise LoraEnsError(f"There is no step {min(unknown)!r}; choose from {', '.join(every)}.")
    size = (
        max(min(MIN_STEP, run.limit), run.limit // 4 // len(steps))
        if run.step_limit is None
        else run.step_limit
    )
    return {step: examples[:size] for step, examples in every.items() if step in steps and examples[:size]}
