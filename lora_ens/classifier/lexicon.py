"""A logistic regression on n-grams, whose logits add to every member's.

A sentence encoder blurs what exact wording gives away, such as a rare word or a negation.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.sparse import hstack

from lora_ens.classifier.labels import Truth
from lora_ens.classifier.logistic import descend, prior_head
from lora_ens.classifier.texts import Cells
from lora_ens.confidence import Array
from lora_ens.data.tokenization.ngrams import Vocabulary

PENALTY, FOLDS = 0.15, 5
MAX_WEIGHTS = 2_000_000  # n-grams times classes
SHARES = (0.05, 100)  # the least and the most weight of its logits, beside the members' 1
# In nats. Where both are nearly always right, the members must lead: they alone understand new wording.
CAUTION = 0.01
MIN_GAIN = 0.01  # of the held-out loss


class Lexicon(NamedTuple):
    vocabulary: Vocabulary
    weights: np.ndarray  # [n-grams, classes]
    bias: np.ndarray

    def __call__(self, texts: Sequence[Cells]) -> np.ndarray:
        x = self.vocabulary(texts)
        used = np.unique(x.indices)
        return x[:, used] @ self.weights[used].astype(np.float32) + self.bias


def fit_lexicon(
    texts: Sequence[Cells],
    truth: Truth,
    weights: Array,
    groups: np.ndarray,
    folds: np.ndarray,
    several: bool,
    loss_with: Callable[[np.ndarray], float],
) -> tuple[Lexicon, np.ndarray] | None:
    """With each row's held-out logits. None unless adding those lowers the members' held-out loss."""
    vocabulary = Vocabulary.fit(texts, groups, MAX_WEIGHTS // truth.shape[1])
    x, folds = vocabulary(texts), folds % FOLDS
    held_out, mean = np.zeros(truth.shape, np.float32), np.zeros((x.shape[1] + 1, truth.shape[1]), np.float32)
    with_bias = hstack([x, np.ones((len(texts), 1), np.float32)], format="csr")
    for left in (folds == fold for fold in np.unique(folds)):
        head = prior_head(len(mean), truth[~left])
        descend(head, with_bias[~left], truth[~left], weights[~left], PENALTY, several)
        held_out[left] = with_bias[left] @ head.numpy()
        mean += head.numpy() / len(np.unique(folds))
    # The members already give each class its usual logit.
    held_out -= (usual := held_out.mean(axis=0))

    def cost(log_share: float) -> float:
        return loss_with(np.exp(log_share) * held_out) + CAUTION * max(0, log_share)

    best = minimize_scalar(cost, bounds=np.log(SHARES), options={"xatol": 0.1})
    if best.fun > (1 - MIN_GAIN) * loss_with(0 * held_out):
        return None
    share = float(np.exp(best.x))
    return Lexicon(
        vocabulary, (share * mean[:-1]).astype(np.float16), share * (mean[-1] - usual)
    ), share * held_out
