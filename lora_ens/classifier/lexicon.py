"""A logistic regression on n-grams, whose logits add to every member's.

A sentence encoder blurs what exact wording gives away, such as a rare word or a negation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import hstack

from lora_ens.classifier.blending import LossWith, fit_blend
from lora_ens.classifier.labels import Truth
from lora_ens.classifier.logistic import cross_validated
from lora_ens.classifier.texts import Cells
from lora_ens.confidence import Array
from lora_ens.data.tokenization.ngrams import Vocabulary

PENALTY = 0.15
MAX_WEIGHTS = 2_000_000  # n-grams times classes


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
    loss_with: LossWith,
) -> tuple[Lexicon, np.ndarray] | None:
    """With each row's held-out logits. None unless adding those lowers the members' held-out loss."""
    vocabulary = Vocabulary.fit(texts, groups, MAX_WEIGHTS // truth.shape[1])
    x = hstack([vocabulary(texts), np.ones((len(texts), 1), np.float32)], format="csr")
    head, held_out = cross_validated(x, truth, weights, folds, PENALTY, several)
    if not (blend := fit_blend(held_out, loss_with)):
        return None
    head = blend.of_head(head)
    return Lexicon(vocabulary, head[:-1].astype(np.float16), head[-1]), blend(held_out)
