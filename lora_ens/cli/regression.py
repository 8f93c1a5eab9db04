"""A user's table, as the frames that a boosting model takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pandas as pd

from lora_ens.boosting.catalogue import suited_to
from lora_ens.boosting.features import is_gap, size_of
from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
from lora_ens.data import Need, Sheet, open_table
from lora_ens.data.tables.values import Values, read_values
from lora_ens.errors import LoraEnsError, listed
from lora_ens.settings import Spelling

CELLS_AT_ONCE = 1_000_000
SCALE_IN_DOUBT = 25  # times the usual size, or the reverse, of a column that gains or loses its % sign


def values_of(
    sheet: Sheet, kinds: Mapping[str, str | None], spelling: Spelling, first: int = 1, *, totals: bool = True
) -> Values:
    """Paths to recordings count from the table's folder."""
    values, folder = read_values(sheet, kinds, spelling, first, totals=totals), Path(sheet.name).parent
    frame = values.frame
    for name, column in frame.items():
        if suited_to(column) == "audio" and any(
            (folder / cell).is_file() for cell in column if not is_gap(cell)
        ):
            frame[name] = [cell if is_gap(cell) else str(folder / cell) for cell in column]
    return values


class Regression:
    """A saved model, and a table that has its columns."""

    def __init__(self, model: str, data: str, spelling: Spelling, targets: Sequence[str] = ()) -> None:
        self.model, self.spelling = UncertaintyBoostingRegressor.from_pretrained(model), spelling
        if not hasattr(self.model, "feature_names_in_"):
            raise LoraEnsError(f"{model} was fitted on columns without names, so it cannot read a file.")
        stored = list(self.model.committees_)
        self.stored_as = dict(zip(targets, stored if len(stored) == 1 else targets))
        if len(self.stored_as) < len(targets) or not {*self.stored_as.values()} <= {*stored}:
            known = listed(stored) if len(stored) > 1 else "one target"
            raise LoraEnsError(f"{model} predicts {known}, but --target names {listed(targets)}.")
        kinds = dict(zip(self.model.feature_names_in_, self.model.kinds_))
        self.kinds = {name: kinds[name] for own in (self.model.modalities or {}).values() for name in own}
        self.kinds |= dict.fromkeys(targets, "number")
        self.sheet = open_table(data, [Need([name]) for name in self.kinds], spelling.encoding)

    def whole(self, *, totals: bool = True) -> pd.DataFrame:
        return self._as_trained(values_of(self.sheet, self.kinds, self.spelling, totals=totals))

    def frames(self) -> Iterator[pd.DataFrame]:
        rows, size, first = self.sheet.rows(), max(1, CELLS_AT_ONCE // len(self.sheet.columns or [0])), 1
        while chunk := list(islice(rows, size)):
            yield self._as_trained(
                values_of(replace(self.sheet, rows=chunk.__iter__), self.kinds, self.spelling, first)
            )
            first += len(chunk)

    def _as_trained(self, values: Values) -> pd.DataFrame:
        """5% is 0.05, unless training had the column as plain numbers such as 5."""
        frame, percent = values.frame, set(values.percent)
        for name in self.kinds:
            scale = self.model.scales_.get(self.stored_as.get(name, name))
            if not (scale and (scale.percent or name in percent)):  # format version 1 has none: 5% stays 5
                continue
            if name in percent and (scale.percent or scale.size <= 1):
                frame[name] = frame[name] / 100
            if scale.percent != (name in percent) and scale.size and (size := size_of(frame[name])):
                larger, smaller = size > scale.size * SCALE_IN_DOUBT, size < scale.size / SCALE_IN_DOUBT
                if larger or (smaller and name in percent):
                    raise LoraEnsError(
                        f"Column {name!r} of {self.sheet.name} reads as about {size:.3g}, and was about "
                        f"{scale.size:.3g} in training. Write it {'with' if scale.percent else 'without'} "
                        "percent signs, as it was then."
                    )
        return frame
