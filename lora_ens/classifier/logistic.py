"""Heads as logistic regressions on members' vectors."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ITERATIONS = 30
STARTING_SCALE, STARTING_PENALTY = 16, 0.5


def cross_entropy(logits: Tensor, truth: Tensor, several: bool) -> Tensor:
    """[..., rows, classes] -> [..., rows]"""
    if several:
        return (F.softplus(logits) - truth * logits).sum(dim=-1)
    return logits.logsumexp(dim=-1) - (truth * logits).sum(dim=-1)


@dataclass
class Logistic:
    """Each `fit` starts from the last, so a path of falling penalties is cheap."""

    vectors: np.ndarray
    truth: np.ndarray
    weights: np.ndarray
    basis: np.ndarray
    several: bool

    def __post_init__(self) -> None:
        self.head = torch.zeros(len(self.basis), self.truth.shape[1])
        self.head[-1] = torch.tensor((self.truth.sum(axis=0) + 0.5) / (len(self.truth) + 1)).logit()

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

    @torch.enable_grad()
    def fit(self, penalty: float) -> np.ndarray:
        """[width + 1, classes], with the bias last."""
        x = torch.tensor(self._standardised)
        truth, weights = (torch.tensor(own, dtype=torch.float32) for own in (self.truth, self.weights))
        optimizer = torch.optim.LBFGS(
            [head := self.head.requires_grad_()],
            max_iter=ITERATIONS,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = (
                weights @ cross_entropy(x @ head, truth, self.several)
                + penalty / 2 * head[:-1].square().sum()
            )
            total.backward()
            return total

        optimizer.step(loss)
        return self.basis @ head.detach().numpy()
