"""Recordings as a modality: openSMILE's ComParE features, reduced by PCA, into a Gaussian MLP."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lora_ens.boosting.features import is_gap
from lora_ens.boosting.learners.networks import GaussianMLP
from lora_ens.data.progress import progress
from lora_ens.errors import LoraEnsError, first_line

FEATURES = 6373
SAMPLING_RATE = 16_000
CACHED_RECORDINGS = 8192  # 25 KB each


@dataclass(eq=False, repr=False)
class Audio(GaussianMLP):
    """For columns of paths to recordings.

    Each is mixed down and resampled to `sampling_rate`. With None, its first channel is read as it is.
    """

    dropout: float = 0.2
    components: int | None = 21
    sampling_rate: int | None = SAMPLING_RATE

    def _inputs(self, frame: pd.DataFrame) -> pd.DataFrame:
        rows = []
        with progress("Reading recordings", len(frame)) as advance:
            for cells in frame.itertuples(index=False):
                own = [
                    np.full(FEATURES, np.nan)
                    if is_gap(cell)
                    else compare_features(Path(cell), self.sampling_rate)
                    for cell in cells
                ]
                rows.append(np.concatenate(own))
                advance(1)
        return pd.DataFrame(np.array(rows), frame.index)


def compare_features(path: Path, sampling_rate: int | None = SAMPLING_RATE) -> np.ndarray:
    if not path.is_file():
        raise LoraEnsError(f"There is no recording {path}.")
    return _extract(path.resolve(), path.stat().st_mtime_ns, sampling_rate)


@lru_cache(CACHED_RECORDINGS)
def _extract(path: Path, modified: int, sampling_rate: int | None) -> np.ndarray:
    smile = _smile(sampling_rate)
    import audiofile  # comes with openSMILE

    try:
        channels, rate = audiofile.read(str(path), always_2d=True)
        signal = channels.mean(axis=0) if sampling_rate else channels[0]
        return smile.process_signal(signal, rate).to_numpy()[0]
    except (RuntimeError, OSError, ValueError) as error:
        raise LoraEnsError(f"Cannot read the recording {path}: {first_line(error)}") from error


@cache
def _smile(sampling_rate: int | None) -> Any:
    try:
        import opensmile
    except ImportError as error:
        raise LoraEnsError(
            "Recordings need openSMILE, whose licence forbids commercial use: pip install opensmile. "
            "Or pass features that you have computed, as columns of numbers."
        ) from error
    return opensmile.Smile(
        opensmile.FeatureSet.ComParE_2016,
        opensmile.FeatureLevel.Functionals,
        sampling_rate=sampling_rate,
        resample=bool(sampling_rate),
    )
