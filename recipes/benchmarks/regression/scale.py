"""How the default regressor's time grows with the rows."""

import time
from collections.abc import Sequence

import numpy as np
import psutil
from sklearn.datasets import make_friedman1

from lora_ens import UncertaintyBoostingRegressor
from lora_ens.evaluation.table import Cell, Table

ROWS = (500, 50_000)
LEVEL = 0.9


def _row(rows: int) -> list[Cell]:
    x, y = make_friedman1(2 * rows, noise=1.0, random_state=0)
    model = UncertaintyBoostingRegressor({"even": [0, 2, 4, 6, 8], "odd": [1, 3, 5, 7, 9]}, random_state=0)
    began = time.perf_counter()
    model.fit(x[:rows], y[:rows])
    fitted = time.perf_counter()
    low, high = model.predict_interval(x[rows:], level=LEVEL)
    covered = np.mean((low <= y[rows:]) & (y[rows:] <= high))
    times = f"{fitted - began:.1f} s", f"{time.perf_counter() - fitted:.2f} s"
    return [rows, *times, f"{psutil.Process().memory_info().rss / 1e6:,.0f} MB", f"{covered:.1%}"]


def measure(sizes: Sequence[int]) -> Table:
    note = "Friedman's first problem: two modalities of five columns. As many new rows are predicted."
    return Table(
        "Boosting",
        note,
        ["rows", "fit", "intervals", "memory after", f"coverage at {LEVEL:.0%}"],
        list(map(_row, sizes)),
    )
