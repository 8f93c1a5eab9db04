"""The tables and figures of a regression experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from lora_ens.confidence import Array
from lora_ens.evaluation import metrics
from lora_ens.evaluation.metrics import Estimate
from lora_ens.evaluation.page import write_page
from lora_ens.evaluation.regression.metrics import calibration_curve, crps, entropy, nll, within
from lora_ens.evaluation.regression.outcomes import LEVEL, Method, Outcome, Results
from lora_ens.evaluation.table import Cell, Table, print_tables

SIGMAS = (1, 2, 3)


def _spread(values: Sequence[Any]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values):.2f}"


def scores(title: str, note: str, results: Results, control: str) -> Table:
    """Standard definitions, pooled over the splits."""
    pooled = {name: Outcome.pooled(own) for name, own in results.items()}
    counts = metrics.resamples(list(pooled[control].units))
    rmse = {name: np.sqrt(metrics.mean((o.y - o.mean) ** 2, counts)) for name, o in pooled.items()}
    timed = any(own[0].seconds for own in results.values())
    rows: list[list[Cell]] = []
    for name, o in pooled.items():
        normal = o.y, o.mean, o.sigma
        seconds = [own.seconds for own in results[name] if own.seconds]
        rows.append(
            [
                name,
                f"{rmse[name][0]:#.4g}",
                Estimate.of(rmse[name] - rmse[control]),
                *(f"{score(*normal).mean():.3f}" for score in (nll, crps)),
                f"{np.mean((o.low <= o.y) & (o.y <= o.high)):.1%}",
                f"{np.mean(o.high - o.low):#.3g}",
                " / ".join(f"{100 * within(*normal, k).mean():.0f}" for k in SIGMAS),
                *[f"{np.median(seconds):.2f} s" if seconds else ""] * timed,
            ]
        )
    note += (
        f" The difference in RMSE from {control!r} is paired, with a 95% bootstrap interval. "
        f"Coverage and mean width (MPIW) are of the {LEVEL:.0%} interval. "
        "PICP is the percentage within 1, 2 and 3 sigma."
    )
    header = ["method", "RMSE", "difference", "NLL", "CRPS", "coverage", "MPIW", "PICP", *["fit"] * timed]
    return Table(title, note, header, rows)


def beside_paper(title: str, note: str, columns: Mapping[str, Results], paper: Mapping[str, str]) -> Table:
    """RMSE as the paper gives it: mean and standard deviation over the splits."""
    rows: list[list[Cell]] = [
        [
            name,
            paper.get(name, ""),
            *(
                _spread([np.sqrt(np.mean((o.y - o.mean) ** 2)) for o in own[name]])
                for own in columns.values()
            ),
        ]
        for name in next(iter(columns.values()))
    ]
    return Table(title, note, ["RMSE", "paper", *columns], rows)


def authors_intervals(title: str, results: Results) -> Table:
    def covered(o: Outcome, sigma: Array, sigmas: int) -> float:
        return 100 * within(o.y, o.mean, sigma, sigmas / 2)[np.isfinite(sigma)].mean()

    rows: list[list[Cell]] = []
    for name in (Method.MEAN, Method.UNBOOSTED, Method.VANILLA, Method.UA, Method.UA_WEIGHTED):
        for modality in results[name][0].sigmas or [""]:
            own = [(o, o.sigmas.get(modality, o.sigma)) for o in results[name]]
            shares = (_spread([covered(o, sigma, k) for o, sigma in own]) for k in SIGMAS)
            rows.append([name, modality, _spread([np.nanmean(sigma) for _, sigma in own]), *shares])
    note = (
        "In the authors' definitions: MPIW is the modality's mean sigma, and PICP at k sigma counts the "
        "ensemble's errors within k / 2 of that modality's sigma."
    )
    return Table(title, note, ["method", "modality", "MPIW", *(f"PICP, {k} sigma" for k in SIGMAS)], rows)


def panels_for(titles: Sequence[str], sharex: bool = True) -> tuple[Figure, list]:
    figure = Figure(figsize=(4.6 * len(titles), 3.8), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False, sharex=sharex)[0])
    for axes, title in zip(panels, titles):
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def calibration_figure(columns: Mapping[str, Results]) -> Figure:
    figure, panels = panels_for(list(columns))
    levels = np.linspace(0, 1, 21)
    for axes, results in zip(panels, columns.values()):
        axes.plot([0, 1], [0, 1], color="black", linewidth=0.6, linestyle=":")
        for name, own in results.items():
            if (o := Outcome.pooled(own)).sigmas:
                axes.plot(levels, calibration_curve(o.y, o.mean, o.sigma, levels), label=name)
        axes.set(xlabel="stated level", ylabel="share of targets covered")
        axes.legend(frameon=False, fontsize="small")
    return figure


def entropy_figure(results: Results, methods: Sequence[str] = (Method.VANILLA, Method.UA)) -> Figure:
    """The density of each modality's predictive entropy."""
    figure, panels = panels_for(methods)
    for axes, name in zip(panels, methods):
        for modality, sigma in Outcome.pooled(results[name]).sigmas.items():
            values = entropy(sigma[sigma > 0])
            x = np.linspace(values.min() - 0.2, values.max() + 0.2, 200)
            # The jitter gives a constant sigma a density.
            axes.plot(x, gaussian_kde(values + np.linspace(-0.01, 0.01, len(values)))(x), label=modality)
        axes.set(xlabel="entropy, in nats", ylabel="density")
        axes.legend(frameon=False)
    return figure


def publish(
    folder: Path, title: str, intro: str, tables: Sequence[Table], figures: Mapping[str, Figure]
) -> Path:
    print_tables(tables)
    return write_page(folder, title=title, intro=intro, figures=figures, tables=tables)
