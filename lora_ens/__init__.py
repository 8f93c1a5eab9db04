"""Fine-tune a language model as a LoRA ensemble, and learn which answers to trust."""

# Imported on first use, so that importing the package does not import torch.
__lazy_modules__ = [
    "lora_ens.boosting.regressor",
    "lora_ens.classifier.model",
    "lora_ens.engine.distributed",
    "lora_ens.ensemble.model",
    "lora_ens.ensemble.resuming",
    "lora_ens.inference.prediction",
]

from lora_ens.boosting.regressor import UncertaintyBoostingRegressor
from lora_ens.classifier.model import LoraEnsembleClassifier
from lora_ens.engine.distributed import use_threads
from lora_ens.ensemble.model import LoraEnsemble
from lora_ens.ensemble.resuming import train_into
from lora_ens.errors import LoraEnsError
from lora_ens.inference.prediction import Prediction

__all__ = ["LoraEnsError", "LoraEnsemble", "Prediction", "UncertaintyBoostingRegressor"]
__all__ += ["LoraEnsembleClassifier", "train_into", "use_threads"]
