"""A subspace classifier on the frozen backbone's token states.

A text's mean state blurs the one word that decides its class. Here each token is matched on its own, by the
share of it that lies along the principal axes of a class's tokens. What no class matches is unfamiliar.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.classifier.blending import Blend, LossWith, fit_blend
from lora_ens.classifier.labels import Truth
from lora_ens.classifier.tokens import Tokens
from lora_ens.confidence.centroids import MIN_ROWS
from lora_ens.confidence.novelty import scale_of
from lora_ens.data import stream
from lora_ens.data.tokenization.ngrams import MIN_GROUPS
from lora_ens.engine.batching import pack

RANK, MAX_AXES = 24, 4096  # of one class; of all, which bounds the time of prediction
TOKENS_AN_AXIS = 4  # so that the axes cannot hold a text's own states
MAX_TOKENS, MAX_FOLDS = 1000, 10  # of one class
SAMPLED_ROWS = 200  # for the states' centre and scale
RIDGE = 0.05  # an axis along which a class's tokens have this sum of squares counts half
FLOOR = 0.02  # added to a match, so that one token cannot rule a class out
NOVELTY_SHARE = 1 / 3  # beside the distance to the nearest centroid, in standard deviations of each


@dataclass(frozen=True, eq=False)
class Subspaces:
    centre: np.ndarray
    scale: np.ndarray
    idf: np.ndarray  # by token id, and last that of any higher id. At most 1.
    axes: np.ndarray  # [classes, rank, width]
    blend: Blend
    distance_weight: float

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), blend=Blend(*saved["blend"]))

    @cached_property
    def _axes(self) -> Tensor:
        return torch.tensor(self.axes).flatten(0, 1).float()

    def _read(self, texts: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        """All their tokens: the states, standardised and at length 1, and the weights."""
        states = torch.cat([own.states for own in texts]) - torch.tensor(self.centre)
        weights = self.idf.take(np.concatenate([own.ids for own in texts]), mode="clip")
        return F.normalize(states / torch.tensor(self.scale)), torch.tensor(weights).float()[:, None]

    def __call__(self, texts: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray]:
        """What to add to each text's logits, and to its distance from the training data."""
        states, weights = self._read(texts)
        along = (F.linear(own, self._axes).unflatten(1, self.axes.shape[:2]) for own in states.split(256))
        lengths = torch.cat([own.norm(dim=2) for own in along])
        starts = np.cumsum([0, *(len(own.ids) for own in texts[:-1])])
        logits, matches, totals = (
            np.add.reduceat((weights * own).numpy(), starts)
            for own in ((lengths**2 + FLOOR).log(), lengths, 1)
        )
        return self.blend(logits / totals), self.distance_weight * (1 - (matches / totals).max(axis=1))

    def of_classes(self, classes: Sequence[Sequence[Tokens]]) -> Self:
        axes = np.zeros((len(classes), min(RANK, MAX_AXES // len(classes)), len(self.centre)), np.float16)
        for found, texts in zip(axes, classes):
            if texts:
                x = torch.mul(*self._read(texts))[:MAX_TOKENS]
                _, spread, own = torch.linalg.svd(x, full_matrices=False)
                own = (own * (spread / (spread**2 + RIDGE).sqrt())[:, None])[: len(x) // TOKENS_AN_AXIS]
                found[: len(own)] = own[: len(found)].numpy()
        return replace(self, axes=axes)


def _idf(ids: Sequence[np.ndarray], groups: np.ndarray) -> np.ndarray:
    """A token of one group counts as unseen, or it would give that group's text away."""
    by_group = pd.Series(list(ids)).groupby(groups)
    counts = np.bincount(np.concatenate([np.unique(np.concatenate(list(own))) for _, own in by_group]))
    counts = np.append(np.trim_zeros(counts * (counts >= MIN_GROUPS), "b"), 0).clip(min=1)
    return (1 - np.log(counts) / np.log(len(np.unique(groups)) + 1)).astype(np.float16)


def fit_subspaces(
    texts: Sequence[Tokens],
    truth: Truth,
    groups: np.ndarray,
    folds: np.ndarray,
    distances: np.ndarray,
    loss_with: LossWith,
) -> tuple[Subspaces, np.ndarray, np.ndarray] | None:
    """With what they add to each held-out row's logits and distance. None unless that lowers the loss.

    `truth` and `groups` are of every text; `folds` and `distances`, of the first ones, which are held out.
    """
    ids, order = [own.ids for own in texts], stream(0, "subspaces").permutation(len(texts))
    sizes = np.array(list(map(len, ids)))

    def sample(among: np.ndarray) -> list[Tokens]:
        rows = order[among[order]]
        return [texts[row] for row in rows[np.cumsum(sizes[rows]) - sizes[rows] < MAX_TOKENS]]

    truth = truth & [len(np.unique(groups[own])) >= MIN_ROWS for own in truth.T]
    states = torch.cat([texts[row].states[:MAX_TOKENS] for row in order[:SAMPLED_ROWS].tolist()]).numpy()
    unblended = Blend(1, np.zeros(1, np.float32))
    base = Subspaces(states.mean(axis=0), scale_of(states), _idf(ids, groups), states[:0], unblended, 1)
    logits, added = np.zeros((len(folds), truth.shape[1]), np.float32), np.zeros(len(folds), np.float32)
    for left in (np.flatnonzero(folds % MAX_FOLDS == fold) for fold in np.unique(folds % MAX_FOLDS)):
        kept = ~np.isin(np.arange(len(texts)), left)
        own = base.of_classes([sample(rows & kept) for rows in truth.T])
        for rows in pack(left.tolist(), sizes.__getitem__, MAX_TOKENS):
            logits[rows], added[rows] = own([texts[row] for row in rows])
    if not (blend := fit_blend(logits, loss_with)):
        return None
    weight = float(NOVELTY_SHARE * distances.std() / (added.std() + 1e-3))
    fitted = replace(base.of_classes(list(map(sample, truth.T))), blend=blend, distance_weight=weight)
    return fitted, blend(logits), weight * added
