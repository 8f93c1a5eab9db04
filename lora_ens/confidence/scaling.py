"""From logits to calibrated probabilities: temperature scaling, or Platt's for several labels."""

from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, softmax

from lora_ens.confidence import Array

MAX_CELLS = 2_000_000  # rows times classes; more add nothing to two numbers


class Scaling(NamedTuple):
    several: bool  # whether a row may have any number of labels
    slope: float = 1.0  # one over the temperature
    shift: float = 0.0

    @classmethod
    def fit(cls, logits: Array, truth: np.ndarray, weights: Array, several: bool) -> tuple[Self, float]:
        """With its loss. Platt's soft targets keep rows that are all right from giving certainty."""
        rows = np.random.default_rng(0).permutation(len(logits))[: MAX_CELLS // logits.shape[1]]
        logits, truth, shares = logits[rows].astype(float), truth[rows], weights[rows] / weights[rows].sum()
        doubt = 1 / (len(rows) + 2)
        targets = np.where(truth, 1 - doubt, doubt / (truth.shape[1] - 1))

        def loss(values: Array) -> tuple[float, Array]:
            scaled = values[0] * logits + values[1]
            logs = log_expit(scaled) if several else log_softmax(scaled, axis=1)
            cells = -targets * logs - several * (1 - targets) * (logs - scaled)
            slopes = np.exp(logs) - targets
            return shares @ cells.sum(axis=1), shares @ np.stack([slopes * logits, slopes]).sum(axis=2).T

        found = minimize(loss, [1.0, 0.0], jac=True, bounds=[(1e-3, 100), (None, None)])
        return cls(several, *found.x.tolist()), float(found.fun)

    def __call__(self, logits: Array) -> Array:
        scaled = self.slope * logits.astype(float) + self.shift
        return expit(scaled) if self.several else softmax(scaled, axis=-1)
