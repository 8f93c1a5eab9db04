"""Which comparisons to run, and where their data is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import pandas as pd

from lora_ens import LoraEnsembleClassifier
from lora_ens.data import open_table
from lora_ens.errors import DataUnavailable
from lora_ens.settings import DEFAULT_ENCODER, Settings

Task = Literal["banking77", "clinc150", "label_issues", "select", "speed", "memory", "emotions", "judged"]


@dataclass(frozen=True)
class ClassifierRun(Settings):
    """What to compare.

    Args:
        data: A folder with intents/banking77, intents/clinc150, emotions and judged.
        tasks: Default: all.
        backbone: For the classifier and every peer.
        first_block: Of the classifier's adapters. Default: its own.
        setfit: Whether to train SetFit, which takes the longest.
        seeds: For select.
    """

    data: str
    tasks: tuple[Task, ...] = get_args(Task)
    backbone: str = DEFAULT_ENCODER
    first_block: int | None = None
    setfit: bool = True
    seeds: int = 10

    def read(self, name: str) -> pd.DataFrame:
        if not (path := next(Path(self.data).glob(f"{name}.*"), None)):
            raise DataUnavailable(f"{self.data} has no table {name}.")
        return pd.DataFrame(open_table(path, []).rows())

    def ours(self, seed: int = 0) -> LoraEnsembleClassifier:
        return LoraEnsembleClassifier(self.backbone, first_block=self.first_block, random_state=seed)
