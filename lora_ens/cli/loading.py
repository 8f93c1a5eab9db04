"""Opening the model that a command names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lora_ens.data.model_hub import BOOSTING_MODEL, local_folder
from lora_ens.errors import LoraEnsError
from lora_ens.settings import Precision, Settings

if TYPE_CHECKING:
    from lora_ens import LoraEnsemble


@dataclass(frozen=True)
class Loading(Settings):
    """How to load an ensemble.

    Args:
        backbone: Where its backbone is now, if it has moved.
        precision: Of the backbone's weights. Default: as saved. Another voids the calibration.
    """

    backbone: str | None = None
    precision: Precision | None = None

    def ensemble(self, name: str) -> "LoraEnsemble":
        if is_boosting(name):
            raise LoraEnsError(f"{name} is a boosting model. It works with predict, eval and select.")
        from lora_ens import LoraEnsemble

        return LoraEnsemble.from_pretrained(name, backbone=self.backbone, precision=self.precision)


def is_boosting(name: str) -> bool:
    if not (folder := local_folder(name)).is_dir():
        raise LoraEnsError(f"There is no folder {name}. Pass the one that train or boost wrote.")
    return (folder / BOOSTING_MODEL).is_file()
