"""From cells that hold sequences to one padded array."""

from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from lora_ens.boosting.features import encode, fit_encoding, is_gap
from lora_ens.boosting.learner import State
from lora_ens.errors import LoraEnsError

MAX_STEPS = 10_000


def _steps(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[int]]:
    """A table with a row for each step of each sequence, and the sequences' lengths.

    Several columns run side by side, and so do the parts of a step that is a vector.
    """
    steps: list[dict[str, Any]] = []
    lengths = []
    for row, cells in zip(frame.index, frame.itertuples(index=False)):
        own: list[Any] = [[] if is_gap(cell) else cell for cell in cells]
        if not all(isinstance(cell, list | tuple | np.ndarray) and len(cell) <= MAX_STEPS for cell in own):
            raise LoraEnsError(
                f"Row {row + 1} of a sequence column must be a list of at most {MAX_STEPS:,} steps."
            )
        lengths.append(max(map(len, own)))
        steps += (
            {
                f"{column}.{n}": part
                for column, value in enumerate(step)
                for n, part in enumerate(np.ravel(value))
            }
            for step in zip_longest(*own)
        )
    return pd.DataFrame(steps, index=np.repeat(frame.index, lengths)), lengths


def fit_sequence_encoding(frame: pd.DataFrame) -> State:
    steps, _ = _steps(frame)
    return {"parts": list(steps.columns), "steps": fit_encoding(steps)}


def encode_sequences(encoding: State, frame: pd.DataFrame) -> np.ndarray:
    """[rows, steps, features], padded with zeros at the end. The last feature marks real steps."""
    steps, lengths = _steps(frame)
    values = encode(encoding["steps"], steps.reindex(columns=encoding["parts"]), bounded=True)
    padded = np.zeros((len(frame), max(lengths), values.shape[1] + 1), np.float32)
    padded[np.arange(max(lengths)) < np.array(lengths)[:, None]] = np.column_stack(
        [values, np.ones(len(values))]
    )
    return padded
