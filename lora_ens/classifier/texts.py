"""A user's texts, as rows of cells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.data import Example, Need
from lora_ens.data.examples import as_text
from lora_ens.data.seen import mark
from lora_ens.data.splitting import numbered
from lora_ens.data.tables.sheet import by_key
from lora_ens.errors import LoraEnsError, listed

Cells = tuple[str, ...]  # one for each text column

MIN_SHARED_GROUPS = 50  # values of a first column; with fewer it is a category, not a question


def read_texts(source: Any, columns: Sequence[Any] | None = None) -> tuple[list[Cells], list[Any]]:
    """The rows, and their columns' names or positions. `columns` are those that a model was trained on."""
    if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        raise LoraEnsError("Texts come as a list, or as a DataFrame of text columns. For one, pass [text].")
    if hasattr(source, "toarray"):
        raise LoraEnsError("The texts are a sparse matrix. Pass the texts themselves, with no vectoriser.")
    if not isinstance(source, pd.DataFrame):
        rows = [own if isinstance(own, Mapping) or np.ndim(own) else [own] for own in source]
        if not rows:
            return [], list(columns or ())
        source = pd.DataFrame(rows, dtype=object)
    frame = source if columns is None else _as_trained(source, columns)
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    texts = [tuple(str(as_text(own, f"Row {n}'s text")) for own in row) for n, row in enumerate(cells, 1)]
    if empty := next((number for number, own in enumerate(texts, 1) if not "".join(own).strip()), None):
        raise LoraEnsError(f"Row {empty} has no text. Fill it in or leave the row out.")
    return texts, list(frame.columns)


def _as_trained(frame: pd.DataFrame, columns: Sequence[Any]) -> pd.DataFrame:
    both_named = all(isinstance(name, str) for name in (*frame.columns, *columns))
    if both_named and not frame.shape[1] == len(columns) == 1:
        return frame[[Need([name]).require(by_key(frame.columns), "The table") for name in columns]]
    if frame.shape[1] != len(columns):
        raise LoraEnsError(f"Each row has {frame.shape[1]} texts, and the classifier reads {len(columns)}.")
    return frame


def cells_of(example: Example, columns: Sequence[Any]) -> Cells:
    """Where a classifier reads two columns, a context is the first and the prompt the second."""
    if len(columns) > 2:
        raise LoraEnsError(f"This classifier reads {listed(columns)}. Give it a table, with predict.")
    if example.turns:
        raise LoraEnsError("A classifier reads neither a system prompt nor earlier turns. Send one message.")
    if example.context and len(columns) == 1:
        raise LoraEnsError("This classifier reads one text, and would not read the context. Leave it out.")
    return (example.context, example.prompt)[-len(columns) :]


def marks_of(texts: Sequence[Cells]) -> NDArray[np.int64]:
    """Hashes, by which a training row is known again."""
    return np.array([int.from_bytes(mark(Example("\0".join(own)))) for own in texts], np.int64)


def groups_of(texts: Sequence[Cells]) -> NDArray[np.int64]:
    """Copies of a row are one group, and so are rows that share the first of several columns."""
    firsts = numbered(own[0] if own[0].strip() else "\0".join(own) for own in texts)
    return firsts if firsts.max() + 1 >= MIN_SHARED_GROUPS else numbered("\0".join(own) for own in texts)
