"""Recordings as a modality: openSMILE's ComParE features, reduced by PCA, into a Gaussian MLP."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lora_ens.boosting.features import is_gap
from lora_ens.boosting.networks import GaussianMLP
from lora_ens.errors import LoraEnsError, first_line
from lora_ens.progress import progress

FEATURES = 6373
CACHED_RECORDINGS = 8192  # 25 KB each


class Audio(GaussianMLP):
    """For columns of paths to recordings."""

    def __init__(
        self,
        hidden: tuple[int, ...] = (24, 16),
        dropout: float = 0.2,
        components: int | None = 21,
        epochs: int = 300,
        learning_rate: float = 0.01,
        folds: int = 5,
    ) -> None:
        super().__init__(hidden, dropout, components, epochs, learning_rate, folds)

    def _inputs(self, frame: pd.DataFrame) -> pd.DataFrame:
        rows = []
        with progress("Reading recordings", len(frame)) as advance:
            for cells in frame.itertuples(index=False):
                own = [
                    np.full(FEATURES, np.nan) if is_gap(cell) else compare_features(Path(cell))
                    for cell in cells
                ]
                rows.append(np.concatenate(own))
                advance(1)
        return pd.DataFrame(np.array(rows), frame.index)


def compare_features(path: Path) -> np.ndarray:
    if not path.is_file():
        raise LoraEnsError(f"There is no recording {path}.")
    return _extract(path.resolve(), path.stat().st_mtime_ns)


@lru_cache(CACHED_RECORDINGS)
def _extract(path: Path, modified: int) -> np.ndarray:
    smile = _smile()
    try:
        return smile.process_file(str(path)).to_numpy()[0]
    except (RuntimeError, OSError, ValueError) as error:
        raise LoraEnsError(f"Cannot read the recording {path}: {first_line(error)}") from error


@cache
def _smile() -> Any:
    try:
        import opensmile
    except ImportError as error:
        raise LoraEnsError(
            "Recordings need openSMILE, whose licence forbids commercial use: pip install opensmile. "
            "Or pass features that you have computed, as columns of numbers."
        ) from error
    return opensmile.Smile(opensmile.FeatureSet.ComParE_2016, opensmile.FeatureLevel.Functionals)
