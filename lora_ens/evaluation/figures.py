"""The figures of an evaluation."""

import numpy as np
from matplotlib.figure import Figure

from lora_ens.evaluation import metrics
from lora_ens.evaluation.rows import Evaluation
from lora_ens.evaluation.statistics import Answers, Sides, paper_estimators, ranking, shifts

STYLES = {"single": ("#999999", "s"), "single, ten samples": ("#E69F00", "^"), "ensemble": ("#0072B2", "o")}
PANELS = {"right": "Accuracy", "likelihood": "Likelihood", "disagreement": "Disagreement"}


def ladder(evaluation: Evaluation) -> Figure:
    """The paper's figure, with 95% intervals."""
    steps = evaluation.ladder
    by_step = [paper_estimators(evaluation, step, list(PANELS)) for step in steps]
    numbered = all(step.isdigit() for step in steps)
    x = [int(step) for step in steps] if numbered else range(len(steps))
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for panel, (axes, title) in enumerate(zip(figure.subplots(1, 3), PANELS.values())):
        for estimator, (colour, marker) in STYLES.items():
            value, low, high = zip(*(step[estimator][panel] for step in by_step))
            axes.plot(x, value, color=colour, marker=marker, markersize=4, label=estimator)
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
        if numbered:
            axes.set_xlabel("mutations")
        else:
            axes.set_xticks(x, steps, rotation=20, ha="right")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def shift(evaluation: Evaluation) -> Figure:
    """For each foreign step: how well it is noticed, and whether confidence stays honest."""
    found = list(shifts(evaluation))
    steps, noticed, excess = [step for step, *_ in found], [], []
    for step, sides, is_familiar in found:
        by_confidence = sides.both(ranking(metrics.auroc, "answer_confidence", is_familiar))[:2]
        noticed.append([*by_confidence, sides.both(ranking(metrics.auroc, "disagreement", is_familiar))[0]])
        own = Sides(evaluation.select(step))
        excess.append(own.both(lambda answers: answers.mean("confidence") - answers.mean("right"))[:2])
    figure = Figure(figsize=(9, 1.4 + 0.36 * len(steps)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    labels = ["ensemble's confidence", "one member's confidence", "the paper's disagreement"]
    styles = [STYLES[name] for name in ("ensemble", "single", "single, ten samples")]
    for axes, values, neutral in ((left, noticed, 0.5), (right, excess, 0)):
        axes.axvline(neutral, color="black", linewidth=0.6, linestyle=":")
        for n, (series, label, (colour, marker)) in enumerate(zip(zip(*values), labels, styles)):
            (value, low, high), y = zip(*series), np.arange(len(steps)) + 0.22 * (n - 1)
            axes.hlines(y, low, high, color=colour, linewidth=1)
            axes.plot(value, y, marker, color=colour, markersize=5, label=label)
        axes.spines[["top", "right"]].set_visible(False)
    left.set_yticks(range(len(steps)), steps)
    left.invert_yaxis()
    left.set_xlabel("AUROC against familiar questions")
    right.set_xlabel("mean confidence less accuracy")
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def trust(evaluation: Evaluation) -> Figure:
    """Risk against coverage, and reliability. Likelihood stands in where there is no confidence."""
    sides = Sides(evaluation.select(None))
    answerers: dict[str, list[Answers]] = {"single": sides.members, "ensemble": [sides.ensemble]}
    missing = any(np.isnan(one.values("confidence")).any() for one in (*sides.members, sides.ensemble))
    score = "likelihood" if missing else "confidence"
    graded = {label: [(one.values(score), one.right) for one in group] for label, group in answerers.items()}
    return trust_of(graded, score)


def trust_of(graded: dict[str, list[tuple[np.ndarray, np.ndarray]]], score: str) -> Figure:
    """Each curve is the mean over some pairs of scores and of which answers were right."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    risk, reliability = figure.subplots(1, 2)
    reliability.plot([0, 1], [0, 1], color="black", linewidth=0.6, linestyle=":")
    for label, group in graded.items():
        colour, marker = STYLES[label]
        curve = np.mean([metrics.risk_coverage(*one) for one in group], axis=0)
        risk.plot(np.arange(1, len(curve) + 1) / len(curve), curve, color=colour, label=label)
        bins = np.mean([metrics.reliability(*one) for one in group], axis=0)
        reliability.plot(*bins, color=colour, marker=marker, markersize=4)
    risk.set(title="Risk and coverage", xlabel=f"share answered, by {score}", ylabel="error rate among them")
    reliability.set(title="Reliability", xlabel=f"{score}, in ten bins of equal mass", ylabel="accuracy")
    risk.legend(frameon=False)
    for axes in (risk, reliability):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
