"""A user's table, as the frames that a boosting model takes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pandas as pd

from lora_ens.boosting.catalogue import suited_to
from lora_ens.boosting.features import is_gap
from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
from lora_ens.config import Spelling
from lora_ens.errors import LoraEnsError
from lora_ens.tables.reading import open_table
from lora_ens.tables.sheet import Need, Sheet
from lora_ens.tables.values import to_frame

CELLS_AT_ONCE = 1_000_000


def frame_of(
    sheet: Sheet, kinds: Mapping[str, str | None], spelling: Spelling, first: int = 1
) -> pd.DataFrame:
    """Paths to recordings count from the table's folder."""
    frame, folder = to_frame(sheet, kinds, spelling, first), Path(sheet.name).parent
    for name, column in frame.items():
        if suited_to(column) == "audio" and any(
            (folder / cell).is_file() for cell in column if not is_gap(cell)
        ):
            frame[name] = [cell if is_gap(cell) else str(folder / cell) for cell in column]
    return frame


class Regression:
    """A saved model, and a table that has its columns."""

    def __init__(self, model: str, data: str, spelling: Spelling, target: str | None = None) -> None:
        self.model, self.spelling = UncertaintyBoostingRegressor.from_pretrained(model), spelling
        if not hasattr(self.model, "feature_names_in_"):
            raise LoraEnsError(f"{model} was fitted on columns without names, so it cannot read a file.")
        self.modalities = dict(self.model.modalities or {})
        kinds = dict(zip(self.model.feature_names_in_, self.model.kinds_))
        self.kinds = {name: kinds[name] for own in self.modalities.values() for name in own}
        self.kinds |= {target: "number"} if target else {}
        self.sheet = open_table(data, [Need([name]) for name in self.kinds])

    def whole(self) -> pd.DataFrame:
        return frame_of(self.sheet, self.kinds, self.spelling)

    def frames(self) -> Iterator[pd.DataFrame]:
        rows, size, first = self.sheet.rows(), max(1, CELLS_AT_ONCE // len(self.sheet.columns or [0])), 1
        while chunk := list(islice(rows, size)):
            yield frame_of(replace(self.sheet, rows=chunk.__iter__), self.kinds, self.spelling, first)
            first += len(chunk)
