"""How much weight another model's logits get beside the members'. Held-out rows decide."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

SHARES = (0.05, 100)  # the least and the most weight, beside the members' 1
# In nats. Where both are nearly always right, the members must lead: they alone understand new wording.
CAUTION = 0.01
MIN_GAIN = 0.01  # of the held-out loss

LossWith = Callable[[np.ndarray], float]  # the members' held-out loss, with some logits added to theirs


class Blend(NamedTuple):
    share: float
    usual: np.ndarray  # of each class. The members already give it its usual logit.

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return self.share * (logits - self.usual)

    def of_head(self, head: np.ndarray) -> np.ndarray:
        """The linear head that gives blended logits. Its last row is the bias."""
        return np.vstack([self.share * head[:-1], self(head[-1])])


def fit_blend(held_out: np.ndarray, loss_with: LossWith) -> Blend | None:
    """None unless adding those logits lowers the loss."""
    usual = held_out.mean(axis=0)

    def cost(log_share: float) -> float:
        return loss_with(Blend(np.exp(log_share), usual)(held_out)) + CAUTION * max(0, log_share)

    best = minimize_scalar(cost, bounds=np.log(SHARES), options={"xatol": 0.1})
    gains = best.fun <= (1 - MIN_GAIN) * loss_with(0 * held_out)
    return Blend(float(np.exp(best.x)), usual) if gains else None
