"""Learners by name. Each is imported on first use, so that tables need no torch."""

import logging
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from lora_ens.boosting.features import is_gap
from lora_ens.boosting.learner import Learner
from lora_ens.errors import LoraEnsError

logger = logging.getLogger(__name__)

# The names are stored with a model, so they must not change.
LEARNERS = {
    "stack": ("stacking.stack", "StackedModels"),
    "forest": ("forest", "Forest"),
    "mlp": ("networks", "GaussianMLP"),
    "lstm": ("networks", "GaussianLSTM"),
    "audio": ("audio", "Audio"),
    "text_encoder": ("text_encoder", "TextEncoder"),
    "text": ("text", "TextAdapter"),
    "text_head": ("text", "TextHead"),
    "sklearn": ("wrapped", "Wrapped"),
}
TABLE, TEXT = "stack", "text_encoder"
TEXT_ADAPTERS = ("text", "text_encoder")
TABLE_LEARNERS = (TABLE, "forest", "mlp", "sklearn")  # they read text as categories
FOREST_SETTINGS = {"trees", "sigma", "style"}
AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".mp3")
MIN_WORDS_OF_TEXT = 2.5


def learner_class(name: str) -> type[Learner]:
    if name not in LEARNERS:
        raise LoraEnsError(f"There is no learner {name!r}; choose from {', '.join(list(LEARNERS)[:-1])}.")
    module, cls = LEARNERS[name]
    return getattr(import_module(f"lora_ens.boosting.learners.{module}"), cls)


def name_of(learner: Learner) -> str | None:
    home = type(learner).__module__.removeprefix("lora_ens.boosting.learners."), type(learner).__name__
    return next((name for name, own in LEARNERS.items() if own == home), None)


def reads_tables(learner: Learner) -> bool:
    return name_of(learner) in TABLE_LEARNERS


def make_learner(wish: Any, frame: pd.DataFrame) -> Learner:
    """From a name, a dict of `learner` and its settings, a learner, a scikit-learn regressor or None."""
    if wish is None or isinstance(wish, str):
        wish = {"learner": wish}
    if not isinstance(wish, Mapping):
        return clone(wish if isinstance(wish, Learner) else learner_class("sklearn")(wish))
    settings = dict(wish)
    name = settings.pop("learner", None) or (
        "forest" if FOREST_SETTINGS & settings.keys() else _suited(frame)
    )
    learner = learner_class(name)()
    if unknown := [key for key in settings if key not in learner.get_params()]:
        known = ", ".join(learner.get_params())
        raise LoraEnsError(f"The learner {name!r} has no setting {unknown[0]!r}; choose from {known}.")
    return learner.set_params(**settings)


def suited_to(column: pd.Series) -> str:
    """The name of the learner for a column like this one."""
    cells = [] if column.dtype.kind in "biufM" else [cell for cell in column if not is_gap(cell)]
    if cells and all(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        return "lstm"
    texts = [str(cell) for cell in cells]
    if texts and all(text.lower().endswith(AUDIO_ENDINGS) for text in texts):
        return "audio"
    varied = len(set(texts)) > len(texts) / 2 and any(map(str.isalpha, "".join(texts[:10])))
    wordy = varied and np.mean([max(len(text.split()), len(text.encode()) / 16) for text in texts])
    return TEXT if wordy >= MIN_WORDS_OF_TEXT else TABLE


def _suited(frame: pd.DataFrame) -> str:
    wishes = {suited_to(column): name for name, column in frame.items()}
    if len(wishes) == 1:
        return next(iter(wishes))
    wishes.pop(TABLE, None)
    logger.warning(
        "Column %r shares a modality with columns of another kind, so it is read as a category. "
        "Give it a modality of its own.",
        next(iter(wishes.values())),
    )
    return TABLE
