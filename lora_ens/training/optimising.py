"""The learning rate and the gradient clipping of every kind of member."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lora_ens.settings import TrainSettings


def learning_rate(step: int, total: int, settings: TrainSettings) -> float:
    rise = round(settings.warmup * total)
    return settings.learning_rate * min((step + 1) / (rise + 1), (total - step) / max(1, total - rise))


def gradient_norms(gradients: Sequence[Tensor]) -> Tensor:
    """Each member's own. Members lie along the first of three axes."""
    return torch.stack([gradient.norm(dim=(1, 2)) for gradient in gradients]).norm(dim=0)


def clip_each(gradients: Sequence[Tensor], norms: Tensor, settings: TrainSettings) -> None:
    factors = (settings.max_grad_norm / (norms + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factors[:, None, None])
