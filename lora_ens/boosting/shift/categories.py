"""Categories that training did not have."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.boosting.features import label
from lora_ens.boosting.shift.probe import Probe
from lora_ens.data import seed_for


def _hashes(column: pd.Series) -> NDArray[np.int64]:
    codes, labels = pd.factorize(column.astype(object).map(label))
    return np.array(list(map(seed_for, labels)), np.int64)[codes]


@dataclass(frozen=True)
class Categories:
    column: int
    seen: NDArray[np.int64]  # the labels' hashes
    rise: float  # for a new one

    @classmethod
    def fit(cls, frame: pd.DataFrame, column: int, if_blank: float, probe: Probe | None) -> Self:
        hashes, rise = _hashes(frame.iloc[:, column]), 0.0
        seen = np.unique(hashes)
        if probe:  # the spread among few categories is known only roughly, so it is taken larger
            rise = probe.rise_by(hashes[probe.rows]) * (1 + 2 / len(seen))
        return cls(column, seen, max(rise, float(if_blank)))

    def are_new(self, frame: pd.DataFrame) -> NDArray[np.bool_]:
        return ~np.isin(_hashes(frame.iloc[:, self.column]), self.seen)
