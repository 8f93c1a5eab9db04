"""Train a small ensemble once for each change of settings, and compare each with the defaults."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.diversity import WAYS, FitPlan
from benchmarks.evaluation import EvalRun, evaluate
from benchmarks.training import TrainRun, train_task
from lora_ens import LoraEnsemble
from lora_ens.cli.arguments import run
from lora_ens.data import digest
from lora_ens.evaluation.folder import ROWS
from lora_ens.evaluation.metrics import aurc
from lora_ens.evaluation.rows import Evaluation
from lora_ens.evaluation.statistics import Sides, average, ranking
from lora_ens.evaluation.table import Cell, Table, paired_cells, print_tables
from lora_ens.settings import (
    DEFAULT_BACKBONE,
    AdapterSettings,
    Precision,
    Settings,
    TrainSettings,
    require_one_of,
)
from tasks import load_task
from tasks.task import Source

Lever = dict[str, Any]


@dataclass(frozen=True)
class LeverRun(Settings):
    """Which changes to try.

    Args:
        base: The precision, adapter and training settings that every run starts from.
        levers: Each is a change of those, such as {rank: 32}, or a `diversity`: bootstrap, mixed, repulsion
            or mc_dropout.
        backbone: A Hub id or a local folder.
        members: The size of each ensemble.
        limit: Questions of the tuning part to answer.
        jobs: Runs at a time. One small ensemble does not fill a GPU.
        out: Where ensembles and rows are kept. A finished run is not repeated.
    """

    base: Lever = field(default_factory=dict)
    levers: list[Lever] = field(default_factory=list)
    backbone: str = DEFAULT_BACKBONE
    members: int = 3
    limit: int = 3000
    jobs: int = 1
    out: str = "reports/levers"


class Trial(NamedTuple):
    precision: Precision | None
    adapter: AdapterSettings
    training: TrainSettings
    diversity: str | None

    @classmethod
    def of(cls, changes: Lever) -> "Trial":
        rest = dict(changes)
        shape = {own.name: rest.pop(own.name) for own in fields(AdapterSettings) if own.name in rest}
        precision, diversity = rest.pop("precision", None), rest.pop("diversity", None)
        require_one_of("diversity", diversity, (None, *WAYS))
        return cls(precision, AdapterSettings(**shape), TrainSettings().updated(**rest), diversity)


def _train(source: Source, run: LeverRun, trial: Trial, folder: Path) -> None:
    if trial.diversity:
        task, shape = load_task(source), asdict(trial.adapter)
        fresh = LoraEnsemble(run.backbone, run.members, match=task.match, precision=trial.precision, **shape)
        fitting = FitPlan(task.training, trial.adapter, trial.training, asdict(source))
        WAYS[trial.diversity](fresh, fitting).save_pretrained(folder)
        return
    plan = TrainRun(
        backbone=run.backbone, members=run.members, out=str(folder), overwrite=True, precision=trial.precision
    )
    train_task(source, plan, trial.adapter, trial.training)


def _try(source: Source, run: LeverRun, trial: Trial) -> Path:
    folder = Path(run.out, digest(repr((source, run.backbone, run.members, run.limit, trial)))[:8])
    if not (folder / ROWS).exists():
        _train(source, run, trial, folder)
        evaluate(folder, EvalRun(limit=run.limit, step_limit=0, part="tuning")).write(folder)
    return folder


def _rows(levers: list[Lever], results: list[Sides]) -> Iterator[list[Cell]]:
    right, risk, base = average("right"), ranking(aurc, "likelihood"), results[0].ensemble
    for lever, sides in zip(levers, results):
        label, ours = ", ".join(f"{name} {value}" for name, value in lever.items()) or "none", sides.ensemble
        cells = paired_cells([right(ours), risk(ours)], [right(base), risk(base)])
        some = fmean(any(own.right for own in row.members) for row in sides.rows)
        yield [label, *cells, f"{1 - risk(ours)[0] / sides.single(risk)[0]:.0%}", f"{some:.3f}"]


def compare(source: Source, run: LeverRun) -> Table:
    levers = [{}, *run.levers]
    trials = [Trial.of(run.base | lever) for lever in levers]
    with ProcessPoolExecutor(run.jobs, get_context("spawn")) as pool:
        folders = list(pool.map(partial(_try, source, run), trials))
    results = [Sides(Evaluation.read(folder).select(None)) for folder in folders]
    return Table(
        f"{run.members} members on {source.task}: {len(results[0].rows):,} tuning questions",
        "Answers are ranked by likelihood. Differences from the first row are paired, with 95% intervals.",
        ["change", "exact match", "difference", "AURC", "difference", "AURC below a member's", "any member"],
        list(_rows(levers, results)),
    )


def main(source: Source, plan: LeverRun) -> None:
    """Show what each change of settings does to accuracy and AURC on a task's tuning part."""
    print_tables([compare(source, plan)])


if __name__ == "__main__":
    run(main)
