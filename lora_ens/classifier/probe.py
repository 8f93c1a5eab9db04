"""For several text columns: a linear probe on how the last column's mean state differs from the others'.

A mean over the whole row is mostly its topic. The difference cancels that, and leaves how an answer stands
to its question, which carries over to other topics.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from lora_ens.classifier.blending import LossWith, fit_blend
from lora_ens.classifier.labels import Truth
from lora_ens.classifier.logistic import cross_validated
from lora_ens.classifier.tokens import Tokens
from lora_ens.confidence import Array
from lora_ens.training.heads import standardising

PENALTIES = (10, 1)  # held-out rows choose


def _features(texts: Sequence[Tokens]) -> np.ndarray:
    """The last column's mean, its direction from the others', and a 1."""
    means = []
    for _, columns, states in texts:
        side = torch.from_numpy(columns == columns[-1])
        means.append(F.normalize(torch.stack([side, ~side]).float(), p=1) @ states)
    last, others = torch.stack(means, dim=1)
    return torch.cat(
        [F.normalize(last), F.normalize(last - others), torch.ones(len(texts), 1)], dim=1
    ).numpy()


class Probe(NamedTuple):
    head: np.ndarray  # [2 * width + 1, classes], with the bias last

    def __call__(self, texts: Sequence[Tokens]) -> np.ndarray:
        return _features(texts) @ self.head


def fit_probe(
    texts: Sequence[Tokens],
    truth: Truth,
    weights: Array,
    folds: np.ndarray,
    several: bool,
    loss_with: LossWith,
) -> tuple[Probe, np.ndarray] | None:
    """With each row's held-out logits. None unless adding those lowers the members' held-out loss."""
    x, found = _features(texts), []
    x = x @ (basis := standardising(x[:, :-1]))
    for penalty in PENALTIES:
        head, held_out = cross_validated(x, truth, weights, folds, penalty, several)
        if blend := fit_blend(held_out, loss_with):
            found.append((Probe(blend.of_head(basis @ head)), blend(held_out)))
    return min(found, key=lambda own: loss_with(own[1]), default=None)
