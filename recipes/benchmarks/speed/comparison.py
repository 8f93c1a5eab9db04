"""Speed and memory beside each way of running an ensemble with PEFT, in one run."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from joblib.externals.loky import ProcessPoolExecutor

from benchmarks.speed import contenders, llama_cpp
from benchmarks.speed.contenders import Timing
from benchmarks.speed.workloads import Workload, workloads
from lora_ens.errors import DataUnavailable
from lora_ens.evaluation.table import Cell, Table
from lora_ens.settings import DEFAULT_BACKBONE, Settings

logger = logging.getLogger("lora_ens.recipes")

Jobs = dict[str, list[Callable[[], Timing]]]  # by contender: one job a batch size

UNTUNED, LOOP, FAST_LOOP = "PEFT loop, plain", "PEFT loop, tuned", "PEFT loop, tuned, at fast's precision"
MIXED, MERGED, COPIED = "PEFT mixed batches", "Merged models", "PEFT aLoRA, copied cache"
FAST_COPIED = "PEFT aLoRA, at fast's precision"
OURS, ORDINARY, FAST = "lora-ens", "lora-ens, ordinary LoRA", "lora-ens, fast"
PLAIN, LLAMA, ONE = "One plain model", "One model in llama.cpp", "lora-ens, one member"
EVERY_ROUND = (LOOP, OURS, FAST_LOOP, FAST)
RIVALS = {  # those that have the same precision and, for ordinary LoRA, the same adapters
    OURS: (LOOP, MIXED, MERGED, COPIED),
    ORDINARY: (LOOP, MIXED, MERGED),
    FAST: (FAST_LOOP, FAST_COPIED),
}


@dataclass(frozen=True)
class SpeedRun(Settings):
    """What to time.

    Args:
        data: A folder of SQuAD's files. Default: the Hub.
        backbone: A Hub id or a local folder.
        members: The ensemble's size.
        examples: How many to train on and to answer.
        rounds: How often to time the tuned loops and lora-ens, in turns. The median is reported.
        tasks: squad for passages, arithmetic for short prompts, shapes for unusual sizes.
        batch_sizes: The peers answer at each. The fastest gives their time, and the first their memory.
        only: Words of the workloads' names. Default: every workload.
        keep: A folder in which to keep the trained ensembles for another run with these settings.
        fresh_processes: False runs all contenders in this process. That saves starting each, and measures
            no memory, so it suits a GPU.
    """

    data: str | None = None
    backbone: str = DEFAULT_BACKBONE
    members: int = 10
    examples: int = 48
    rounds: int = 1
    tasks: tuple[str, ...] = ("squad", "arithmetic")
    batch_sizes: tuple[int, ...] = (8, 32)
    only: list[str] | None = None
    keep: str | None = None
    fresh_processes: bool = True

    def __post_init__(self) -> None:
        self._number("examples", 2, whole=True)
        self._number("rounds", 1, whole=True)

    def perform[T](self, job: Callable[[], T]) -> T:
        return in_fresh_process(job) if self.fresh_processes else job()


def in_fresh_process[T](job: Callable[[], T]) -> T:
    """Unlike multiprocessing's, it does not import the main script, whose libraries would count as memory."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(job).result()


def _jobs(run: SpeedRun, work: Workload, folder: Path) -> Jobs:
    """Unusual sizes meet only the loop, and the peer that is the fastest at usual ones."""
    several = not work.training and len(work.calls[0]) > min(run.batch_sizes)
    usual, contexts = bool(work.lessons), work.has_contexts

    def peft(way: str, kind: str = "default-ordinary", tuned: bool = True) -> list[Callable[[], Timing]]:
        sizes = run.batch_sizes if several else run.batch_sizes[:1]
        return [partial(contenders.peft, way, folder / kind, work, tuned, size) for size in sizes]

    def ours(kind: str) -> list[Callable[[], Timing]]:
        return [partial(contenders.ours, folder / kind, work)]

    entries = {
        LOOP: (True, peft("PeftMember")),
        OURS: (True, ours("default")),
        FAST_LOOP: (True, peft("PeftMember", "fast-ordinary")),
        FAST: (True, ours("fast")),
        UNTUNED: (True, peft("PeftMember", tuned=False)),
        COPIED: (contexts, peft("CopiedCache", "default")),
        FAST_COPIED: (usual and contexts, peft("CopiedCache", "fast")),
        ORDINARY: (usual and contexts and not work.training, ours("default-ordinary")),
        MERGED: (not work.training and (usual or not contexts), peft("Merged")),
        MIXED: (usual and not work.training, peft("MixedBatches")),
        ONE: (usual, ours("one")),
    }
    return {name: jobs for name, (enters, jobs) in entries.items() if enters}


def _race(run: SpeedRun, work: Workload, folder: Path) -> dict[str, Timing]:
    """After the first round, a peer keeps to the batch size that was its fastest."""
    logger.info("Timing: %s.", work.label)
    timings, seconds, again = {}, {}, {}
    for name, jobs in _jobs(run, work, folder).items():
        found = list(map(run.perform, jobs))
        best = min(range(len(jobs)), key=[own.seconds for own in found].__getitem__)
        timings[name], seconds[name], again[name] = found[0], [found[best].seconds], jobs[best]
    for name in EVERY_ROUND * (run.rounds - 1):
        seconds[name].append(run.perform(again[name]).seconds)
    timings = {name: own._replace(seconds=median(seconds[name])) for name, own in timings.items()}
    if merged := timings.get(MERGED):
        timings[PLAIN] = merged._replace(seconds=merged.seconds / work.members)
    if (
        (tokens := timings[OURS].answer_tokens)
        and work.backbone == DEFAULT_BACKBONE
        and llama_cpp.is_installed()
    ):
        timings[LLAMA] = run.perform(partial(contenders.llama, folder, work, list(run.batch_sizes), tokens))
    return timings


def _table(work: Workload, timings: dict[str, Timing], rate: float, with_memory: bool) -> Table:
    def row(name: str, own: Timing) -> list[Cell]:
        def over(*peers: str) -> str:
            times = [timings[peer].seconds for peer in peers if peer in timings]
            return f"{min(times) / own.seconds:.1f}x" if name in RIVALS else ""

        rivals = RIVALS.get(name, ())  # on some CPUs our matmuls are no gain, and the plain loop is faster
        return [
            name,
            f"{own.seconds:.2f} s",
            *(over(UNTUNED, *rivals[:1]), over(UNTUNED, *rivals), over(UNTUNED)),
            f"{own.operations / own.seconds / rate:.0%}" if own.operations and name != FAST else "",
            f"{own.megabytes:,.0f} MB ({own.megabytes / timings[UNTUNED].megabytes:.2f}x)"
            * (with_memory and bool(own.megabytes)),
            f"{own.answer_tokens:.1f}" if own.answer_tokens else "",
        ]

    order = (
        UNTUNED,
        LOOP,
        MIXED,
        MERGED,
        COPIED,
        ORDINARY,
        OURS,
        FAST_LOOP,
        FAST_COPIED,
        FAST,
        PLAIN,
        LLAMA,
        ONE,
    )
    ratios = ["over the faster loop", "over the fastest peer", "over the plain loop"]
    return Table(
        f"{work.label}: {work.size:,} examples, {work.members} members",
        "",
        ["contender", "time", *ratios, "of the rate", "memory", "tokens"],
        [row(name, timings[name]) for name in order if name in timings],
    )


def _prepare(work: Workload, folder: Path) -> None:
    from benchmarks.speed import ensembles  # only the timed processes may hold torch

    ensembles.prepare(work, folder)


def measure(run: SpeedRun) -> Iterator[Table]:
    rates = run.perform(contenders.matmul_rates)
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
                if run.only and not any(word in work.label for word in run.only):
                    continue
                if not (folder := Path(run.keep or scratch, work.ensembles)).exists():
                    run.perform(partial(_prepare, work, folder))
                yield _table(work, _race(run, work, folder), max(rates), run.fresh_processes)
