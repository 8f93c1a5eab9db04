"""Opening the model that a command names."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lora_ens.data.model_hub import BOOSTING_MODEL, CLASSIFIER, kind_in, local_folder
from lora_ens.errors import LoraEnsError
from lora_ens.settings import AnswerSettings, Precision, Settings

if TYPE_CHECKING:
    from lora_ens import LoraEnsemble, LoraEnsembleClassifier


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
            raise LoraEnsError(f"{name} is a boosting model. It works with predict, eval, select and serve.")
        from lora_ens import LoraEnsemble

        return LoraEnsemble.from_pretrained(name, backbone=self.backbone, precision=self.precision)

    def classifier(self, name: str, answering: AnswerSettings | None = None) -> "LoraEnsembleClassifier":
        usual = asdict(AnswerSettings())
        given = asdict(answering or AnswerSettings()) | {"precision": self.precision}
        if flag := next((flag for flag, own in given.items() if own != usual.get(flag)), None):
            raise LoraEnsError(f"{name} is a classifier, which does not take --{flag}.")
        from lora_ens import LoraEnsembleClassifier

        return LoraEnsembleClassifier.from_pretrained(name, backbone=self.backbone)

    def any_kind(self, name: str) -> Any:
        if is_boosting(name):
            from lora_ens import UncertaintyBoostingRegressor

            return UncertaintyBoostingRegressor.from_pretrained(name)
        return self.classifier(name) if is_classifier(name) else self.ensemble(name)


def _kind(name: str) -> str | None:
    if not (folder := local_folder(name)).is_dir():
        raise LoraEnsError(f"There is no folder {name}. Pass the one that train, classify or boost wrote.")
    return kind_in(folder)


def is_boosting(name: str) -> bool:
    return _kind(name) == BOOSTING_MODEL


def is_classifier(name: str) -> bool:
    return _kind(name) == CLASSIFIER
