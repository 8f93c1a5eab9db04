"""Parkinsons Telemonitoring (Tsanas and Little 2009, CC BY 4.0), with folds by row and by subject."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold

from lora_ens.boosting.learner import Normal, Targets
from lora_ens.boosting.learners.forest import Forest
from lora_ens.data import stream
from lora_ens.data.tables.values import read_frame
from lora_ens.errors import DataUnavailable, first_line
from lora_ens.evaluation.regression import summary
from lora_ens.evaluation.regression.outcomes import (
    METHODS,
    Method,
    Outcome,
    Results,
    Split,
    gather,
    our_methods,
)

logger = logging.getLogger("lora_ens.recipes")

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/parkinsons/telemonitoring/parkinsons_updrs.data"
SHA256 = "f2c7d5025dec4e92e7feae367a5f7ccf58789a10ac6b54bdf15976c599f9dd39"
TARGET, SUBJECT = "total_UPDRS", "subject#"
_SHIMMER = ["Shimmer", "Shimmer(dB)", "Shimmer:APQ3", "Shimmer:APQ5", "Shimmer:APQ11", "Shimmer:DDA"]
_JITTER = ["Jitter(%)", "Jitter(Abs)", "Jitter:RAP", "Jitter:PPQ5", "Jitter:DDP"]
MODALITIES = {
    "amplitude": [*_SHIMMER, "NHR", "HNR", "RPDE", "DFA", "age", "sex"],
    "frequency": [*_JITTER, "PPE", "age", "sex"],
}
FOLDS, AUTHORS_TREES = 5, 300
PAPER = {
    "Amplitude": "3.21 ± 0.06",
    "Frequency": "3.32 ± 0.10",
    Method.VANILLA: "3.18 ± 0.05",
    Method.UA: "3.04 ± 0.04",
    Method.UA_WEIGHTED: "3.05 ± 0.05",
}


def load(data: str | None) -> pd.DataFrame:
    if data is None:
        import pooch

        try:
            data = pooch.retrieve(URL, SHA256, Path(URL).name, pooch.os_cache("lora-ens"))
        except (OSError, ValueError) as error:
            raise DataUnavailable(
                f"Cannot download {URL} ({first_line(error)[:100]}). "
                "Pass the file: make boost TASK=parkinsons DATA=parkinsons_updrs.data"
            ) from error
    path = Path(data, Path(URL).name) if Path(data).is_dir() else Path(data)
    numbers = [TARGET, *MODALITIES["amplitude"], *MODALITIES["frequency"]]
    return read_frame(path, {SUBJECT: "category"} | dict.fromkeys(numbers, "number"))


def _splits(frame: pd.DataFrame, group: str | None, seeds: int) -> Iterator[Split]:
    for seed in range(seeds):
        folds = (GroupKFold if group else KFold)(FOLDS, shuffle=True, random_state=seed)
        for number, (train, test) in enumerate(folds.split(frame, groups=group and frame[group]), 1):
            logger.info("By %s: seed %d, fold %d of %d.", "subject" if group else "row", seed, number, FOLDS)
            yield Split(frame.iloc[train], frame.iloc[test], TARGET, group, seed)


def authors_methods(split: Split) -> dict[str, Outcome]:
    """As their code has it: in-sample weights, fusion by inverse variance, and no calibration."""

    def forest(name: str, weights: np.ndarray) -> Callable[[pd.DataFrame], Normal]:
        own, columns = Forest(AUTHORS_TREES, "jackknife", "classic"), MODALITIES[name]
        targets = Targets(split.y, weights / weights.mean() + 1e-9, np.arange(len(weights)))
        own.fit_held_out(split.train[columns], targets, stream(split.seed, name))
        return lambda frame: own.predict(frame[columns])

    def fused(second: Normal, power: int = 0) -> Outcome:
        means, sigmas = np.stack([first, second], axis=1)
        weights = sigmas.clip(min=1e-6) ** -power
        normal = Normal(*(np.average(values, axis=0, weights=weights) for values in (means, sigmas)))
        return split.outcome(normal, sigmas=dict(zip(MODALITIES, sigmas)))

    even = np.ones(len(split.train))
    amplitude = forest("amplitude", even)
    first, seen = amplitude(split.test), amplitude(split.train)
    plain, by_loss, by_doubt = (
        forest("frequency", weights)(split.test)
        for weights in (even, (split.y - seen.mean) ** 2, seen.sigma**2)
    )
    return {
        Method.MEAN: split.training_mean(),
        "Amplitude": split.outcome(first),
        "Frequency": split.outcome(plain),
        Method.UNBOOSTED: fused(plain),
        Method.VANILLA: fused(by_loss),
        Method.UA: fused(by_doubt),
        Method.UA_WEIGHTED: fused(by_doubt, power=2),
    }


def _ours(split: Split) -> dict[str, Outcome]:
    """Every method on forests, as in the paper, and the learned fusions on the default learner."""
    methods, forests = (Method.FUSED, Method.DEFAULT), our_methods(split, MODALITIES, METHODS, "forest")
    forests["Boosted on residuals"], stacks = (
        forests.pop(Method.DEFAULT),
        our_methods(split, MODALITIES, methods),
    )
    return forests | {"Stack, unboosted": stacks[Method.FUSED], Method.DEFAULT: stacks[Method.DEFAULT]}


def run(data: str | None, seeds: int | None, folder: Path) -> Path:
    frame, seeds = load(data), seeds or 1
    protocols = {"by row": None, "by subject": SUBJECT}
    authors: dict[str, Results] = {}
    ours: dict[str, Results] = {}
    for label, group in protocols.items():
        authors[label] = gather(map(authors_methods, _splits(frame, group, 1)))
        ours[label] = gather(map(_ours, _splits(frame, group, seeds)))
    tables = [
        summary.beside_paper("Table IV: the authors' protocol", "Five folds.", authors, PAPER),
        *(summary.authors_intervals(f"Table V, {label}", own) for label, own in authors.items()),
        *(
            summary.scores(f"The authors' protocol, {label}", "Five folds.", own, Method.UNBOOSTED)
            for label, own in authors.items()
        ),
        *(
            summary.scores(f"lora-ens, {label}", f"Five folds; seeds: {seeds}.", own, Method.UNBOOSTED)
            for label, own in ours.items()
        ),
    ]
    curves = {f"Figure 3, {label}": own for label, own in authors.items()}
    figures = {
        "calibration": summary.calibration_figure(curves),
        "default": summary.calibration_figure(
            {
                f"lora-ens, {label}": {name: own[name] for name in (Method.UNBOOSTED, Method.DEFAULT)}
                for label, own in ours.items()
            }
        ),
        "entropy": summary.entropy_figure(authors["by row"]),
    }
    intro = (
        f"{len(frame):,} recordings of {frame[SUBJECT].nunique()} subjects (Tsanas and Little 2009). "
        "Folds by row test on people who were seen in training; folds by subject, on new people."
    )
    return summary.publish(folder, "Parkinson's telemonitoring", intro, tables, figures)
