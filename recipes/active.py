"""Does `select` pick better rows to label than chance does?"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lora_ens import UncertaintyBoostingRegressor
from lora_ens.cli.arguments import run
from lora_ens.data import stream
from lora_ens.data.tables.values import read_frame
from lora_ens.evaluation import metrics
from lora_ens.evaluation.metrics import Estimate
from lora_ens.evaluation.table import Cell, Table, print_tables

TEST_SHARE = 0.3


def _errors(frame: pd.DataFrame, seed: int, rounds: int, k: int, selecting: bool) -> list[float]:
    """Test RMSE after each round. The last column is the target."""
    x, y = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy()
    test, order = np.split(stream("active", seed).permutation(len(frame)), [int(TEST_SHARE * len(frame))])
    labelled, pool, errors = order[:k], order[k:], []
    for _ in range(rounds + 1):
        model = UncertaintyBoostingRegressor(random_state=seed).fit(x.iloc[labelled], y[labelled])
        errors.append(float(np.sqrt(np.mean((model.predict(x.iloc[test]) - y[test]) ** 2))))
        picked = model.select(x.iloc[pool], k) if selecting else list(range(k))
        labelled, pool = np.append(labelled, pool[picked]), np.delete(pool, picked)
    return errors


def compare(path: Path, seeds: int, rounds: int, k: int) -> Table:
    frame = read_frame(path, {}, others=True)
    chosen, chance = (
        np.array([_errors(frame, s, rounds, k, own) for s in range(seeds)]).T for own in (True, False)
    )
    counts = metrics.resamples([str(seed) for seed in range(seeds)])
    rows: list[list[Cell]] = [
        [
            k * number,
            f"{ours.mean():.3f}",
            f"{theirs.mean():.3f}",
            Estimate.of(metrics.mean(ours - theirs, counts)),
        ]
        for number, (ours, theirs) in enumerate(zip(chosen, chance), 1)
    ]
    note = f"Test RMSE over {seeds} seeds. Differences are paired by seed, with 95% intervals."
    return Table(path.name, note, ["labelled rows", "select", "random", "difference"], rows)


@dataclass(frozen=True)
class ActiveRun:
    """The experiment.

    Args:
        data: A table whose last column is the target.
        seeds: How many random splits to repeat it on.
        rounds: Rounds of labelling, after a first random batch.
        k: Rows in each batch.
    """

    data: str
    seeds: int = 10
    rounds: int = 4
    k: int = 50


def main(plan: ActiveRun) -> None:
    """Compare `select` with random choice, for a boosting model."""
    print_tables([compare(Path(plan.data), plan.seeds, plan.rounds, plan.k)])


if __name__ == "__main__":
    run(main)
