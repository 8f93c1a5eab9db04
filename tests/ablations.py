"""Each fast path beside its plain twin. A benchmark and no test: it is here as it needs private parts."""

from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from operator import truediv
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any
from unittest.mock import patch

import pandas as pd
from tiny import peak_megabytes

from benchmarks.speed import contenders, ensembles
from benchmarks.speed.comparison import in_fresh_process
from benchmarks.speed.workloads import Workload, workloads
from lora_ens import LoraEnsemble, LoraEnsembleClassifier, UncertaintyBoostingRegressor
from lora_ens.cli.arguments import run
from lora_ens.engine.encoding.encoder import shared_encoder
from lora_ens.settings import DEFAULT_BACKBONE, DEFAULT_ENCODER

TICKETS = Path(__file__).parents[1] / "examples" / "tickets.csv"
TWINS = {"nothing": lambda *_: None, "zero": lambda *_: 0, "same": lambda own, *_: own}


def fit_classifier(rows: pd.DataFrame) -> None:
    LoraEnsembleClassifier(epochs=1, first_block=3).fit(rows.iloc[:, 0], rows.iloc[:, 1])


def fit_regressor(rows: pd.DataFrame) -> None:
    """On runs of one to twelve tickets, which vary in length as reviews do. The target does not follow it."""
    texts = pd.DataFrame({"text": [" ".join(rows.iloc[n : n + 1 + n % 12, 0]) for n in range(len(rows))]})
    UncertaintyBoostingRegressor(learners={"all": "text_encoder"}).fit(texts, texts.index // 12)


FITS = {"Classifier, training": fit_classifier, "Regressor, training": fit_regressor}


@dataclass(frozen=True)
class Ablation:
    replace: str  # a name within lora_ens
    by: Any  # a value, one of TWINS, or module:name
    workload: str
    ensemble: str = "default"
    examples: int = 5  # few, so that both runs of a pair meet the same load on a shared machine
    memory: bool = False  # measure the peak, not the time

    def applied(self, on: bool) -> AbstractContextManager:
        twin = TWINS.get(self.by) or resolve_name(self.by) if isinstance(self.by, str) else self.by
        return patch(f"lora_ens.{self.replace}", twin) if on else nullcontext()

    def peak(self, on: bool, folder: Path, work: Workload) -> float:
        with self.applied(on):
            contenders.ours(folder, work)
        return peak_megabytes()

    def ratio(self, folder: Path, work: Workload, pairs: int) -> float:
        work = work._replace(calls=[call[: self.examples] for call in work.calls[:2]])
        if self.memory:
            return truediv(*(in_fresh_process(partial(self.peak, on, folder, work)) for on in (True, False)))
        loaded = {}

        def seconds(on: bool) -> float:
            with self.applied(on):
                loaded[on] = loaded.get(on) or LoraEnsemble.from_pretrained(folder)
                return timeit(partial(contenders.perform, copy(loaded[on]), work), number=1)

        return median(seconds(True) / seconds(False) for _ in range(pairs))

    def fitting_ratio(self, pairs: int) -> float:
        rows = pd.read_csv(TICKETS)[: self.examples]
        _held = shared_encoder(DEFAULT_ENCODER)  # so that no timed fit loads it

        def seconds(on: bool) -> float:
            with self.applied(on):
                return timeit(partial(FITS[self.workload], rows), number=1)

        return median(seconds(True) / seconds(False) for _ in range(pairs))


@dataclass(frozen=True)
class AblationRun:
    """What to switch off.

    Args:
        ablations: By fast path.
        pairs: Timed runs with and without it, in turns. The median ratio is reported.
        data: A folder of SQuAD's files. Default: the Hub.
        backbone: A Hub id or a local folder.
    """

    ablations: dict[str, dict[str, Any]]
    pairs: int = 7
    data: str | None = None
    backbone: str = DEFAULT_BACKBONE


def main(plan: AblationRun) -> None:
    """Switch off each of the engine's fast paths in turn, on the speed benchmark's workloads."""
    tasks = (workloads(name, plan.data, plan.backbone, 10, 48) for name in ("squad", "arithmetic", "shapes"))
    works = {work.label: work for task in tasks for work in task}
    with TemporaryDirectory() as scratch:
        for name, given in plan.ablations.items():
            own = Ablation(**given)
            if own.workload in FITS:
                ratio = own.fitting_ratio(plan.pairs)
            else:
                if not (folder := Path(scratch, works[own.workload].ensembles)).exists():
                    ensembles.prepare(works[own.workload], folder)
                ratio = own.ratio(folder / own.ensemble, works[own.workload], plan.pairs)
            print(f"Without {name}: {ratio - 1:+.0%} {'memory' if own.memory else 'time'}", flush=True)


if __name__ == "__main__":
    run(main)
