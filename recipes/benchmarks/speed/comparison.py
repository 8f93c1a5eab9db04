"""Speed and memory beside each way of running an ensemble with PEFT, in one run."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from joblib.externals.loky import ProcessPoolExecutor

from benchmarks.speed import contenders
from benchmarks.speed.contenders import Timing
from benchmarks.speed.workloads import Workload, workloads
from lora_ens.errors import DataUnavailable
from lora_ens.evaluation.table import Cell, Table
from lora_ens.settings import DEFAULT_BACKBONE, Settings

logger = logging.getLogger("lora_ens.recipes")

Jobs = dict[str, list[Callable[[], Timing]]]  # by contender: one job a batch size

LOOP, MIXED, COPIED, MERGED = "PEFT loop", "PEFT mixed batches", "PEFT aLoRA, copied cache", "Merged models"
OURS, ORDINARY, FAST = "lora-ens", "lora-ens, ordinary LoRA", "lora-ens, fast"
PLAIN, ONE = "One plain model", "lora-ens, one member"


@dataclass(frozen=True)
class SpeedRun(Settings):
    """What to time.

    Args:
        data: A folder of SQuAD's files. Default: the Hub.
        backbone: A Hub id or a local folder.
        members: The ensemble's size.
        examples: SQuAD examples to train on and to answer. Short prompts use half as many.
        rounds: How often to time each contender, in turns. The median is reported.
        tasks: squad for passages, arithmetic for short prompts, shapes for unusual sizes.
        batch_sizes: The peers answer at each. The fastest gives their time, and the first their memory.
    """

    data: str | None = None
    backbone: str = DEFAULT_BACKBONE
    members: int = 10
    examples: int = 96
    rounds: int = 1
    tasks: tuple[str, ...] = ("squad", "arithmetic")
    batch_sizes: tuple[int, ...] = (8, 32)

    def __post_init__(self) -> None:
        self._number("examples", 2, whole=True)
        self._number("rounds", 1, whole=True)


def in_fresh_process[T](job: Callable[[], T]) -> T:
    """Unlike multiprocessing's, it does not import the main script, whose libraries would count as memory."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(job).result()


def _jobs(run: SpeedRun, work: Workload, folder: Path) -> Jobs:
    """Unusual sizes meet only the loop, and the peer that is the fastest at usual ones."""
    several = not work.training and len(work.calls[0]) > min(run.batch_sizes)
    usual, contexts = bool(work.lessons), work.has_contexts

    def peft(way: str, kind: str = "ordinary") -> list[Callable[[], Timing]]:
        sizes = run.batch_sizes if several else run.batch_sizes[:1]
        return [partial(contenders.peft, way, folder / kind, work, size) for size in sizes]

    def ours(kind: str) -> list[Callable[[], Timing]]:
        return [partial(contenders.ours, folder / kind, work)]

    entries = {
        LOOP: (True, peft("PeftMember")),
        OURS: (True, ours("default")),
        COPIED: (contexts, peft("CopiedCache", "default")),
        ORDINARY: (usual and contexts and not work.training, ours("ordinary")),
        MERGED: (not work.training and (usual or not contexts), peft("Merged")),
        FAST: (usual and contexts, ours("fast")),
        MIXED: (usual and not work.training, peft("MixedBatches")),
        ONE: (usual, ours("one")),
    }
    return {name: jobs for name, (enters, jobs) in entries.items() if enters}


def _race(run: SpeedRun, work: Workload, folder: Path) -> dict[str, Timing]:
    logger.info("Timing: %s.", work.label)
    jobs = _jobs(run, work, folder)
    rounds = [
        {name: list(map(in_fresh_process, own)) for name, own in jobs.items()} for _ in range(run.rounds)
    ]
    timings = {
        name: rounds[0][name][0]._replace(
            seconds=median(min(timing.seconds for timing in own[name]) for own in rounds),
            megabytes=median(own[name][0].megabytes for own in rounds),
        )
        for name in jobs
    }
    if merged := timings.get(MERGED):
        timings[PLAIN] = merged._replace(seconds=merged.seconds / work.members)
    return timings


def _table(work: Workload, timings: dict[str, Timing], rate: float) -> Table:
    loop = timings[LOOP]

    def row(name: str, own: Timing) -> list[Cell]:
        # Ordinary LoRA meets the peers that run the same adapters.
        peers = [LOOP, MIXED, MERGED] if name == ORDINARY else [LOOP, MIXED, MERGED, COPIED]
        fastest = min(timings[peer].seconds for peer in peers if peer in timings)
        return [
            name,
            f"{own.seconds:.1f} s",
            "" if name in (PLAIN, ONE) else f"{loop.seconds / own.seconds:.1f}x",
            f"{fastest / own.seconds:.1f}x" if name in (OURS, ORDINARY, FAST) else "",
            f"{own.operations / own.seconds / rate:.0%}" if own.operations and name != FAST else "",
            f"{own.megabytes:,.0f} MB ({own.megabytes / loop.megabytes:.2f}x)",
            f"{own.answer_tokens:.1f}" if own.answer_tokens else "",
        ]

    order = (LOOP, MIXED, MERGED, COPIED, ORDINARY, OURS, FAST, PLAIN, ONE)
    return Table(
        f"{work.label}: {work.size:,} examples, {work.members} members",
        "",
        ["contender", "time", "over the loop", "over the fastest peer", "of the rate", "memory", "tokens"],
        [row(name, timings[name]) for name in order if name in timings],
    )


def _prepare(work: Workload, folder: Path) -> None:
    from benchmarks.speed import ensembles  # only the timed processes may hold torch

    ensembles.prepare(work, folder)


def measure(run: SpeedRun) -> Iterator[Table]:
    rates = in_fresh_process(contenders.matmul_rates)
    yield Table(
        "Matmul rates in float32",
        "Below, 'of the rate' is the matmuls that a job needs, over its time, as a share of the first. "
        "Memory is a fresh process's peak resident size; merged models need that of one for each member.",
        ["library", "GFLOP/s"],
        [[name, f"{rate / 1e9:,.0f}"] for name, rate in zip(("lora-ens's", "torch's default"), rates)],
    )
    for name in run.tasks:
        try:
            works = list(workloads(name, run.data, run.backbone, run.members, run.examples))
        except DataUnavailable:
            logger.warning(
                "Leaving out %s: SQuAD is out of reach. Pass it with: make bench DATA=folder", name
            )
            continue
        with TemporaryDirectory() as scratch:
            for work in works:
                folder = Path(scratch, work.ensembles)
                if not folder.exists():
                    in_fresh_process(partial(_prepare, work, folder))
                yield _table(work, _race(run, work, folder), max(rates))
