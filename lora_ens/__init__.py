"""Fine-tune a language model as a LoRA ensemble, and learn which answers to trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lora_ens.errors import LoraEnsError

if TYPE_CHECKING:
    from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
    from lora_ens.engine.distributed import use_threads
    from lora_ens.ensemble.model import LoraEnsemble
    from lora_ens.ensemble.resuming import train_into
    from lora_ens.inference.prediction import Prediction

__all__ = ["LoraEnsError", "LoraEnsemble", "Prediction", "UncertaintyBoostingRegressor"]
__all__ += ["train_into", "use_threads"]

# Resolved on first use, so that importing the package does not import torch.
_HOMES = {
    "LoraEnsemble": "lora_ens.ensemble.model",
    "Prediction": "lora_ens.inference.prediction",
    "UncertaintyBoostingRegressor": "lora_ens.boosting.regressor",
    "train_into": "lora_ens.ensemble.resuming",
    "use_threads": "lora_ens.engine.distributed",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lora_ens' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
