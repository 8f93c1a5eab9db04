"""A user's regressor on labelled rows that it did not see."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lora_ens.boosting.forecast import Forecast
from lora_ens.confidence import Array
from lora_ens.evaluation.page import write_page
from lora_ens.evaluation.regression.outcomes import LEVEL
from lora_ens.evaluation.regression.summary import panels_for
from lora_ens.evaluation.table import Cell, Table

LEVELS = (0.5, 0.8, 0.9, 0.95)
MAX_POINTS = 2000

Checked = Mapping[str, tuple[Array, Forecast]]  # by target: the true values, and what was predicted


def _scatter(checked: Checked) -> Figure:
    figure, panels = panels_for([name.replace("$", r"\$") for name in checked], sharex=False)
    for axes, (y, forecast) in zip(panels, checked.values()):
        shown, mean = slice(None, None, -(-len(y) // MAX_POINTS)), forecast.fused.mean
        axes.vlines(y[shown], *(end[shown] for end in forecast.interval(LEVEL)), color="0.85", linewidth=0.6)
        for label, rows in (("familiar", ~forecast.unfamiliar), ("unfamiliar", forecast.unfamiliar)):
            axes.plot(y[shown][rows[shown]], mean[shown][rows[shown]], ".", markersize=4, label=label)
        axes.axline((y.mean(), y.mean()), slope=1, color="black", linewidth=0.6, linestyle=":")
        axes.set(xlabel="true", ylabel=f"predicted, with the {LEVEL:.0%} interval")
        axes.legend(frameon=False, fontsize="small")
    return figure


def _coverage(checked: Checked) -> Table:
    rows: list[list[Cell]] = []
    for name, (y, forecast) in checked.items():
        for level, (low, high) in zip(LEVELS, map(forecast.interval, LEVELS)):
            covered = np.mean((low <= y) & (y <= high))
            rows.append([name, f"{level:.0%}", f"{covered:.1%}", f"{np.mean(high - low):.4g}"])
    note = "The share of true values inside the intervals should be near their level."
    return Table("Coverage by level", note, ["target", "level", "covered", "mean width"], rows)


def _features(importances: pd.Series) -> Table:
    note = "Each column's share of the rise in held-out squared error when one column is blank."
    rows: list[list[Cell]] = [[str(name), f"{share:.1%}"] for name, share in importances.items()]
    return Table("Features used", note, ["column", "importance"], rows)


def write_report(
    folder: Path,
    intro: str,
    checked: Checked,
    importances: pd.Series,
    tables: Sequence[Table] = (),
    figures: Mapping[str, Figure] | None = None,
) -> Path:
    return write_page(
        folder,
        title=", ".join(checked),
        intro=intro,
        figures={"predictions": _scatter(checked), **(figures or {})},
        tables=[_coverage(checked), *tables, _features(importances)],
    )
