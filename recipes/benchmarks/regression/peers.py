"""Boosting beside NGBoost, CatBoost and MAPIE, on the same splits and in the same run."""

import json
import logging
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
from sklearn.model_selection import KFold

from lora_ens.boosting.learner import Normal, fold_numbers
from lora_ens.data import stream
from lora_ens.data.tables.values import read_frame
from lora_ens.errors import LoraEnsError
from lora_ens.evaluation.regression import summary
from lora_ens.evaluation.regression.outcomes import LEVEL, Method, Outcome, Split, fused_again, gather
from lora_ens.evaluation.table import Table
from lora_ens.settings import Settings

logger = logging.getLogger("lora_ens.recipes")

FOLDS = 5
NUMERIC = {"concrete": ("concrete*.csv*", "Age (day)"), "wine": ("winequality-red.csv*", "quality")}
REVIEWS = "*clothing*.csv*"
REVIEW_TEXT = ["Title", "Review Text"]
REVIEW_TABLE = ["Age", "Positive Feedback Count", "Division Name", "Department Name", "Class Name"]
REVIEW_TARGET, REVIEW_GROUP = "Rating", "Clothing ID"


@dataclass(frozen=True)
class PeerRun(Settings):
    """Which regressions to compare.

    Args:
        tables: Any of concrete, wine and reviews.
        reviews: How many of the reviews to use.
        peers_python: The interpreter of an environment with NGBoost, CatBoost and MAPIE.
    """

    tables: tuple[Literal["concrete", "wine", "reviews"], ...] = ("concrete", "wine", "reviews")
    reviews: int = 3000
    peers_python: str = ".venv-peers/bin/python"


def _peers(python: str, split: Split, texts: list[str]) -> dict[str, Outcome]:
    with TemporaryDirectory() as folder:
        for name, frame in (("train", split.train), ("test", split.test.drop(columns=split.target))):
            frame.to_csv(Path(folder, f"{name}.csv"), index=False)
        job = {"folder": folder, "target": split.target, "group": split.group, "texts": texts, "level": LEVEL}
        subprocess.run(
            [python, "-P", Path(__file__).with_name("peer_models.py"), json.dumps(job)], check=True
        )
        results = json.loads(Path(folder, "results.json").read_bytes())
    return {
        name: split.outcome(
            Normal(*np.array(own["normal"])), tuple(np.array(own["interval"])), seconds=own["seconds"]
        )
        for name, own in results.items()
    }


def _ours(split: Split, modalities: Any = None, learners: Any = None) -> Callable[..., Outcome]:
    """Fit once. The result gives the outcome under any rule, from all modalities or from some."""
    began = time.perf_counter()
    model = split.fitted(modalities, learners=learners)
    seconds = time.perf_counter() - began
    parts = model.committee_.parts(split.test[model.feature_names_in_])

    def outcome(rule: str = "learned", stages: slice | None = None) -> Outcome:
        forecast = fused_again(model.committee_, parts, rule, stages or slice(None))
        return split.of_forecast(forecast, seconds=None if stages else seconds)

    return outcome


def _numeric(name: str, path: Path, column: str, python: str) -> Table:
    frame = read_frame(path, {column: "number"}, others=True)

    def outcomes(rows: tuple[np.ndarray, np.ndarray]) -> dict[str, Outcome]:
        split = Split(frame.iloc[rows[0]], frame.iloc[rows[1]], frame.columns[-1], None, 0)
        ours = _ours(split)
        return {
            Method.MEAN: split.training_mean(),
            Method.UNBOOSTED: ours("mean"),
            Method.DEFAULT: ours(),
        } | _peers(python, split, [])

    results = gather(map(outcomes, KFold(FOLDS, shuffle=True, random_state=0).split(frame)))
    return summary.scores(
        f"{name}: {len(frame):,} rows", "Five folds; all columns as one modality.", results, Method.DEFAULT
    )


def _reviews(path: Path, python: str, rows: int, backbone: str) -> Table:
    kinds = dict.fromkeys([*REVIEW_TEXT, REVIEW_GROUP], "category") | dict.fromkeys(
        [*REVIEW_TABLE, REVIEW_TARGET]
    )
    frame = read_frame(path, kinds).sample(frac=1, random_state=0)[:rows]
    held_out = fold_numbers(frame[REVIEW_GROUP].factorize()[0], FOLDS, stream("reviews")) == FOLDS - 1
    split = Split(frame[~held_out], frame[held_out], REVIEW_TARGET, REVIEW_GROUP, 0)
    table = _ours(split, {"table": REVIEW_TABLE})
    outcomes = {Method.MEAN: split.training_mean(), "Table alone": table()} | _peers(
        python, split, REVIEW_TEXT
    )
    for label, learner in (("head", "text_head"), ("adapter", "text")):
        learners = {"text": {"learner": learner, "backbone": backbone}}
        both = _ours(split, {"text": REVIEW_TEXT, "table": REVIEW_TABLE}, learners)
        outcomes |= {f"Text {label} alone": both(stages=slice(1)), f"Text {label} and table": both()}
    # Neither learner was boosted: the text's came first, and the table's was fitted alone.
    text, alone = both("mean", slice(1)), table("mean")
    outcomes[Method.UNBOOSTED] = split.outcome(
        Normal((text.mean + alone.mean) / 2, (text.sigma + alone.sigma) / 2)
    )
    note = f"{held_out.sum():,} rows of other products are held out. The adapter reuses the head's features."
    return summary.scores(f"reviews: {len(frame):,} rows", note, gather([outcomes]), "Text adapter and table")


def compare(run: PeerRun, data: str | None, backbone: str) -> Iterator[Table]:
    """A table for each data set that is somewhere under `data`."""
    for name in run.tables:
        pattern = REVIEWS if name == "reviews" else NUMERIC[name][0]
        if not (path := data and next(Path(data).rglob(pattern), None)):
            logger.warning("Leaving out %s. Pass a folder that holds %s as DATA=.", name, pattern)
        elif not Path(run.peers_python).exists():
            raise LoraEnsError(
                f"There is no {run.peers_python}. Run this through make bench, which builds it."
            )
        elif name == "reviews":
            yield _reviews(path, run.peers_python, run.reviews, backbone)
        else:
            yield _numeric(name, path, NUMERIC[name][1], run.peers_python)
