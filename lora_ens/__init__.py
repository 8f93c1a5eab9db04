"""Fine-tune a language model as a LoRA ensemble, and learn which answers to trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lora_ens.errors import LoraEnsError

if TYPE_CHECKING:
    from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
    from lora_ens.language.ensemble import LoraEnsemble
    from lora_ens.prediction import Prediction

__all__ = ["LoraEnsError", "LoraEnsemble", "Prediction", "UncertaintyBoostingRegressor"]

# Resolved on first use, so that importing the package does not import torch.
_HOMES = {
    "LoraEnsemble": "lora_ens.language.ensemble",
    "Prediction": "lora_ens.prediction",
    "UncertaintyBoostingRegressor": "lora_ens.boosting.regressor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lora_ens' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
