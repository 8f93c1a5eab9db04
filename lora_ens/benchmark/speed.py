"""Speed and memory beside a PEFT loop, in one run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

from lora_ens.benchmark import contenders
from lora_ens.benchmark.contenders import Timing
from lora_ens.config import DEFAULT_BACKBONE, Settings
from lora_ens.errors import DataUnavailable
from lora_ens.examples import Example
from lora_ens.report.table import Cell, Table
from lora_ens.tasks import load_task
from lora_ens.tasks.task import Source

logger = logging.getLogger(__name__)

T = TypeVar("T")
Job = Callable[[], Timing]

PEFT_BATCH_SIZES = (8, 32)
ONE_AT_A_TIME = 8


@dataclass(frozen=True)
class SpeedRun(Settings):
    """What to time.

    Args:
        data: A folder of SQuAD's files. Default: the Hub.
        backbone: A Hub id or a local folder.
        members: The ensemble's size.
        examples: SQuAD examples to train on and to answer. Short prompts use half as many.
        rounds: How often to time each contender, in turns. The median is reported.
        tasks: squad for passages, arithmetic for short prompts.
    """

    data: str | None = None
    backbone: str = DEFAULT_BACKBONE
    members: int = 10
    examples: int = 120
    rounds: int = 1
    tasks: tuple[str, ...] = ("squad", "arithmetic")

    def __post_init__(self) -> None:
        self._number("examples", 2, whole=True)
        self._number("rounds", 1, whole=True)


class Race(NamedTuple):
    size: int
    peft: list[Job]  # the fastest gives the time; the first, at batch size 8, the memory
    ours: dict[str, Job]


def in_fresh_process(job: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job).result()


def _races(run: SpeedRun, name: str, folder: Path) -> Iterator[Race]:
    squad = name == "squad"
    label, size = ("SQuAD", run.examples) if squad else ("Short prompts", run.examples // 2)
    task = load_task(Source(name, run.data if squad else None, size))
    questions = task.tuning[:size]
    logger.info("%s: training adapters to answer with.", label)
    in_fresh_process(partial(contenders.prepare, run.backbone, run.members, task.training, folder))

    def peft(calls: Sequence[Sequence[Example]], sizes: Sequence[int]) -> list[Job]:
        adapter = folder / "ordinary" / "seed-0"
        return [partial(contenders.peft_answering, run.backbone, adapter, calls, size) for size in sizes]

    def ours(kind: str, calls: Sequence[Sequence[Example]]) -> Job:
        return partial(contenders.our_answering, folder / kind, calls)

    yield Race(
        len(task.training),
        [partial(contenders.peft_training, run.backbone, task.training)],
        {f"{label}, training": partial(contenders.our_training, run.backbone, run.members, task.training)},
    )
    answering = {f"{label}, answer and score": ours("default", [questions])}
    if squad:
        answering[f"{label}, answer and score, ordinary LoRA"] = ours("ordinary", [questions])
    yield Race(len(questions), peft([questions], PEFT_BATCH_SIZES), answering)
    if not squad:
        alone = [[question] for question in questions[:ONE_AT_A_TIME]]
        yield Race(len(alone), peft(alone, [1]), {f"{label}, one at a time": ours("default", alone)})


def _rows(run: SpeedRun, race: Race) -> Iterator[list[Cell]]:
    logger.info("Timing: %s.", "; ".join(race.ours))
    jobs = [*race.peft, *race.ours.values()]
    timings = []
    for own in zip(*([in_fresh_process(job) for job in jobs] for _ in range(run.rounds))):
        seconds, megabytes = median(t.seconds for t in own), median(t.megabytes for t in own)
        timings.append(Timing(seconds, megabytes, own[0].answer_tokens))
    peft = timings[0]
    loop = run.members * min(timing.seconds for timing in timings[: len(race.peft)])
    for label, ours in zip(race.ours, timings[len(race.peft) :]):
        yield [
            label,
            race.size,
            f"{loop:.0f} s",
            f"{ours.seconds:.1f} s",
            f"{loop / ours.seconds:.1f}x",
            f"{peft.megabytes:.0f} MB",
            f"{ours.megabytes:.0f} MB ({ours.megabytes / peft.megabytes:.2f}x)",
            f"{peft.answer_tokens:.1f} / {ours.answer_tokens:.1f}" if ours.answer_tokens else "",
        ]


def measure(run: SpeedRun) -> Table:
    rows: list[list[Cell]] = []
    for name in run.tasks:
        try:
            with TemporaryDirectory() as folder:
                rows += [row for race in _races(run, name, Path(folder)) for row in _rows(run, race)]
        except DataUnavailable:
            logger.warning(
                "Leaving out SQuAD, whose data is out of reach. Pass it with: make bench DATA=folder"
            )
    return Table(
        f"{run.members} members of {run.backbone} beside a PEFT loop with ordinary LoRA",
        f"The loop's time is {run.members} times that of one member, at the faster of batch sizes 8 and 32 "
        "when answering. Memory is the peak resident size of a fresh process; PEFT's is one model at batch "
        "size 8. Answer tokens are PEFT's mean, then ours.",
        [
            "work",
            "examples",
            "PEFT loop",
            "lora-ens",
            "speed-up",
            "PEFT memory",
            "our memory",
            "answer tokens",
        ],
        rows,
    )
