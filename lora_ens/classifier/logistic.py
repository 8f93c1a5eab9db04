"""Logistic regressions, on members' vectors or on n-grams."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ITERATIONS, FOLDS = 30, 5
STARTING_SCALE, STARTING_PENALTY = 16, 0.5


def cross_entropy(logits: Tensor, truth: Tensor, several: bool) -> Tensor:
    """[..., rows, classes] -> [..., rows]"""
    if several:
        return (F.softplus(logits) - truth * logits).sum(dim=-1)
    return logits.logsumexp(dim=-1) - (truth * logits).sum(dim=-1)


def prior_head(inputs: int, truth: np.ndarray) -> Tensor:
    """[inputs, classes]: only the last row, the bias, is set."""
    head = torch.zeros(inputs, truth.shape[1])
    head[-1] = torch.tensor((truth.sum(axis=0) + 0.5) / (len(truth) + 1)).logit()
    return head


def descend(
    head: Tensor, x: Any, truth: np.ndarray, weights: np.ndarray, penalty: float, several: bool
) -> None:
    """Move `head` towards the least loss. `x` is an array, sparse or not, whose last column is 1."""
    targets, shares = (torch.tensor(own, dtype=torch.float32) for own in (truth, weights))

    def loss() -> Tensor:
        logits = torch.from_numpy(x @ head.numpy())
        slopes = shares[:, None] * ((logits.sigmoid() if several else logits.softmax(dim=1)) - targets)
        head.grad = torch.from_numpy(x.T @ slopes.numpy())
        head.grad[:-1] += penalty * head[:-1]
        return shares @ cross_entropy(logits, targets, several) + penalty / 2 * head[:-1].square().sum()

    torch.optim.LBFGS([head], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe").step(loss)


def cross_validated(
    x: Any, truth: np.ndarray, weights: np.ndarray, folds: np.ndarray, penalty: float, several: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of heads that each leave out a fold, and each row's logits under the one that left it out."""
    heads, held_out = [], np.zeros(truth.shape, np.float32)
    for left in (folds % FOLDS == fold for fold in np.unique(folds % FOLDS)):
        head = prior_head(x.shape[1], truth[~left])
        descend(head, x[~left], truth[~left], weights[~left], penalty, several)
        held_out[left] = x[left] @ head.numpy()
        heads.append(head.numpy())
    return np.mean(heads, axis=0), held_out


@dataclass
class Logistic:
    """Each `fit` starts from the last, so a path of falling penalties is cheap."""

    vectors: np.ndarray
    truth: np.ndarray
    weights: np.ndarray
    basis: np.ndarray
    several: bool

    def __post_init__(self) -> None:
        self.head = prior_head(len(self.basis), self.truth)

    @property
    def _standardised(self) -> np.ndarray:
        return self.vectors @ self.basis[:-1] + self.basis[-1]

    def starting_head(self) -> np.ndarray:
        """Towards each class's mean. One that fitted the rows would leave the adapters nothing to learn."""
        if self.several:
            return self.fit(STARTING_PENALTY)
        sums = (self._standardised[:, :-1].T * self.weights) @ self.truth
        directions = sums / (np.linalg.norm(sums, axis=0) + 1e-6)
        return self.basis @ np.vstack([STARTING_SCALE * directions, self.head[-1]])

    def fit(self, penalty: float) -> np.ndarray:
        """[width + 1, classes], with the bias last."""
        descend(self.head, self._standardised, self.truth, self.weights, penalty, self.several)
        return self.basis @ self.head.numpy()
