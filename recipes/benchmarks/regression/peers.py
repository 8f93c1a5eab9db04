"""Boosting beside NGBoost, CatBoost and MAPIE, on the same splits and in the same run."""

import json
import logging
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pandas.util import hash_pandas_object
from sklearn.model_selection import ShuffleSplit

from lora_ens.boosting.learner import Normal, fold_numbers
from lora_ens.data import stream
from lora_ens.data.tables.values import read_frame
from lora_ens.errors import LoraEnsError
from lora_ens.evaluation.regression import summary
from lora_ens.evaluation.regression.outcomes import LEVEL, Method, Outcome, Passed, Split, gather
from lora_ens.evaluation.table import Table
from lora_ens.settings import Settings

logger = logging.getLogger("lora_ens.recipes")

FOLDS = 5
UCI = ("concrete", "energy", "wine", "naval", "power", "protein")
FILES = {"wine": "winequality-red.csv*", "reviews": "*clothing*.csv*"}  # the others start with their names
TEST_SHARE, LARGE = 0.1, 5000  # rows
FEW_COPIES = 0.01  # of the test rows
REVIEW_TEXT = ["Title", "Review Text"]
REVIEW_TABLE = ["Age", "Positive Feedback Count", "Division Name", "Department Name", "Class Name"]
REVIEW_TARGET, REVIEW_GROUP = "Rating", "Clothing ID"


@dataclass(frozen=True)
class PeerRun(Settings):
    """Which regressions to compare.

    Args:
        tables: Any of concrete, energy, wine, naval, power, protein and reviews. A table's target is last.
        splits: Random 90/10 splits of each table.
        large_splits: The same, of one with over 5,000 rows.
        peers: Which to run. Default: all.
        sizes: Also time a generated problem with so many rows, the smallest first.
        reviews: How many of the reviews to use.
        text_learners: Those to try on the reviews.
        peers_python: The interpreter of an environment with NGBoost, CatBoost and MAPIE.
    """

    tables: tuple[str, ...] = (*UCI, "reviews")
    splits: int = 20
    large_splits: int = 5
    peers: tuple[str, ...] | None = None
    sizes: tuple[int, ...] = ()
    reviews: int = 3000
    text_learners: tuple[str, ...] = ("text_encoder", "text_head", "text")
    peers_python: str = ".venv-peers/bin/python"


def _peers(run: PeerRun, splits: Sequence[Split], texts: list[str]) -> list[dict[str, Outcome]]:
    with TemporaryDirectory() as top:
        jobs: list[dict[str, Any]] = []
        for number, split in enumerate(splits):
            (folder := Path(top, str(number))).mkdir()
            for name, frame in (("train", split.train), ("test", split.test.drop(columns=split.target))):
                frame.to_csv(folder / f"{name}.csv", index=False)
            jobs.append({"folder": str(folder), "target": split.target, "group": split.group})
        shared = {"texts": texts, "level": LEVEL, "peers": run.peers}
        script = Path(__file__).with_name("peer_models.py")
        subprocess.run(
            [run.peers_python, "-P", script, json.dumps([job | shared for job in jobs])], check=True
        )
        results = [json.loads(Path(job["folder"], "results.json").read_bytes()) for job in jobs]
    return [
        {
            name: split.outcome(
                Normal(*np.array(own["normal"])), tuple(np.array(own["interval"])), seconds=own["seconds"]
            )
            for name, own in found.items()
        }
        for split, found in zip(splits, results)
    ]


def _ours(split: Split, modalities: Any = None, learners: Any = None) -> tuple[Passed, Outcome]:
    began = time.perf_counter()
    model = split.fitted(modalities, learners=learners)
    seconds, passed = time.perf_counter() - began, Passed.of(model, split.test)
    return passed, split.of_forecast(passed.whole(), seconds=seconds)


def _are_copies(split: Split) -> np.ndarray:
    return hash_pandas_object(split.test, index=False).isin(hash_pandas_object(split.train, index=False))


def _numeric(name: str, path: Path, run: PeerRun) -> Table:
    frame = read_frame(path, {}, others=True)
    count = run.large_splits if len(frame) > LARGE else run.splits
    splits = [
        Split(frame.iloc[train], frame.iloc[test], frame.columns[-1], None, 0)
        for train, test in ShuffleSplit(count, test_size=TEST_SHARE, random_state=0).split(frame)
    ]
    ours, widening, flagged, covered = [], [], [], []
    for split in splits:
        passed, outcome = _ours(split)
        forecast = passed.whole()
        ours.append({Method.MEAN: split.training_mean(), Method.DEFAULT: outcome})
        widening.append(forecast.widening.sum() / (forecast.fused.sigma - forecast.widening).sum())
        covered.append(split.test[split.target].between(*forecast.interval(LEVEL)))
        flagged.append(forecast.unfamiliar.mean())
    note = (
        f"{count} random 90/10 splits, pooled; all columns as one modality. The safeguards against shift add "
        f"{np.mean(widening):.1%} to our sigma, and flag {np.mean(flagged):.1%} of the rows."
    )
    if np.mean(copies := np.concatenate([_are_copies(split) for split in splits])) > FEW_COPIES:
        note += (
            f" {copies.mean():.0%} of the test rows are copies of training rows; we cover "
            f"{np.concatenate(covered)[~copies].mean():.1%} of the others."
        )
    results = gather([*ours, *_peers(run, splits, [])])
    return summary.scores(f"{name}: {len(frame):,} rows", note, results, Method.DEFAULT)


def _reviews(path: Path, run: PeerRun, backbone: str) -> Table:
    kinds = dict.fromkeys([*REVIEW_TEXT, REVIEW_GROUP], "category") | dict.fromkeys(
        [*REVIEW_TABLE, REVIEW_TARGET]
    )
    frame = read_frame(path, kinds).sample(frac=1, random_state=0)[: run.reviews]
    held_out = fold_numbers(frame[REVIEW_GROUP].factorize()[0], FOLDS, stream("reviews")) == FOLDS - 1
    split = Split(frame[~held_out], frame[held_out], REVIEW_TARGET, REVIEW_GROUP, 0)
    outcomes = {Method.MEAN: split.training_mean(), "Table alone": _ours(split, {"table": REVIEW_TABLE})[1]}
    for label in run.text_learners:
        given = {"learner": label} | ({} if label == "text_encoder" else {"backbone": backbone})
        passed, both = _ours(split, {"text": REVIEW_TEXT, "table": REVIEW_TABLE}, {"text": given})
        alone = split.of_forecast(passed.fused("learned", slice(1)))
        outcomes |= {f"{label} alone": alone, f"{label} and table": both}
    outcomes[Method.UNBOOSTED] = split.of_forecast(passed.fused("mean"))
    results = gather([outcomes, *_peers(run, [split], REVIEW_TEXT)])
    note = f"{held_out.sum():,} rows of other products are held out."
    return summary.scores(f"reviews: {len(frame):,} rows", note, results, f"{label} and table")


def compare(run: PeerRun, data: str | None, backbone: str) -> Iterator[Table]:
    """A table for each data set that is somewhere under `data`."""
    for name in run.tables:
        pattern = FILES.get(name, f"{name}*.csv*")
        if not (path := data and next(Path(data).rglob(pattern), None)):
            logger.warning("Leaving out %s. Pass a folder that holds %s as DATA=.", name, pattern)
        elif not Path(run.peers_python).exists():
            raise LoraEnsError(
                f"There is no {run.peers_python}. Run this through make bench, which builds it."
            )
        elif name == "reviews":
            yield _reviews(path, run, backbone)
        else:
            yield _numeric(name, path, run)
