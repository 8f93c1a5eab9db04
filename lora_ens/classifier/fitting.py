"""Training members that each leave out a fold, which gives every row a held-out prediction."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_ens.classifier.averaging import averaged, first_trained
from lora_ens.classifier.committee import Committee, Scores
from lora_ens.classifier.labels import Labels, Truth
from lora_ens.classifier.lexicon import fit_lexicon
from lora_ens.classifier.logistic import Logistic, cross_entropy
from lora_ens.classifier.probe import fit_probe
from lora_ens.classifier.subspaces import fit_subspaces
from lora_ens.classifier.texts import Cells
from lora_ens.classifier.tokens import CachedTokens
from lora_ens.confidence import Array
from lora_ens.confidence.centroids import Centroids
from lora_ens.confidence.scaling import Scaling
from lora_ens.data import stream
from lora_ens.data.tokenization.windowing import size_of
from lora_ens.engine.encoding.corpus import CachedCorpus
from lora_ens.engine.encoding.encoder import Encoder
from lora_ens.engine.stack import Stack
from lora_ens.settings import ClassifierSettings, TrainSettings
from lora_ens.training.heads import first_adapted, fresh_member, outputs_of, standardising, train_with_heads

PENALTIES = (3, 0.5, 0.08)  # for the heads' logistic regressions; held-out rows choose
HEAD_RATE = 0.04  # at the default learning rate
RATE_TIMES_WIDTH, MAX_RATE = 1.5, 0.004  # the default: a step moves a wider layer's output further
ROWS_TO_MEET, EPOCHS = 20_000, (2, 4)  # by default: as many epochs as make so many rows, within these


class Rows(NamedTuple):
    texts: list[Cells]
    truth: Truth
    weights: Array
    groups: np.ndarray


def folds_of(rows: Rows, count: int, seed: int) -> np.ndarray:
    """Whole groups are dealt out by their rarest class, so that each fold gets its share of every class."""
    firsts, sizes = np.unique(rows.groups, return_index=True)[1], rows.truth.sum(axis=0)
    rarest = np.where(rows.truth[firsts], sizes, len(rows.truth) + 1).argmin(axis=1)
    order = np.lexsort([stream(seed, "folds").random(len(firsts)), rarest])
    return np.argsort(order)[rows.groups] % count


def fit_committee(
    encoder: Encoder, rows: Rows, labels: Labels, settings: ClassifierSettings
) -> tuple[Committee, Scores]:
    """With each row's scores under the member that left it out, from before its weights are averaged."""
    count, several = len(rows.texts), labels.several
    folds = folds_of(rows, settings.members, settings.seed)
    names = labels.names() if len(rows.texts[0]) == 1 else {}  # one more row each, for every member
    texts = encoder.windowing([*rows.texts, *([own] for own in names.values())])
    truth = np.vstack([rows.truth, np.eye(len(labels.classes), dtype=bool)[list(names)]])
    kept = np.append(folds, [-1] * len(names)) != np.arange(settings.members)[:, None]
    weights = kept * np.append(rows.weights / rows.weights.mean(), np.ones(len(names)))

    usual = first_trained(encoder, count, sum(map(size_of, texts)))
    first_block = first_adapted(encoder, usual if settings.first_block is None else settings.first_block)
    first_own = max(first_block, first_adapted(encoder, None))  # the blocks below it are averaged
    corpus = CachedCorpus(encoder, texts, first_block)
    [bare] = corpus.vectors(None, range(len(texts)))
    basis, targets = standardising(bare), torch.tensor(truth, device=encoder.device)

    def regressions(vectors: Iterable[np.ndarray]) -> Iterator[Logistic]:
        for own, taken, shares in zip(vectors, kept, weights):
            yield Logistic(own[taken], truth[taken], shares[taken], basis, several)

    def loss(logits: Tensor, batch: list[int]) -> Tensor:
        return cross_entropy(logits, targets[batch], several)

    epochs = settings.epochs or int(np.clip(round(ROWS_TO_MEET / count), *EPOCHS))
    rate = min(MAX_RATE, RATE_TIMES_WIDTH / encoder.width)
    seeds = range(settings.seed, settings.seed + settings.members)
    fresh = [fresh_member(f"seed-{seed}", encoder, first_block, settings.rank) for seed in seeds]
    members, trained = train_with_heads(
        corpus,
        averaged(fresh, fresh[:1], first_own),  # what will be averaged must start alike
        np.stack([own.starting_head() for own in regressions([bare] * len(seeds))]),
        basis,
        weights,
        loss,
        TrainSettings(epochs, settings.batch_size, settings.learning_rate or rate),
        HEAD_RATE / rate,
    )
    vectors, left_out = corpus.vectors(Stack(encoder, members), range(len(texts))), (folds, np.arange(count))

    def held_out(heads: np.ndarray) -> np.ndarray:
        return outputs_of(vectors, heads)[left_out]

    def loss_of(logits: np.ndarray) -> float:
        return Scaling.fit(logits, rows.truth, rows.weights, several)[1]

    paths = np.array([list(map(own.fit, PENALTIES)) for own in regressions(vectors)]).swapaxes(0, 1)
    # The mean of the two heads ranks errors better than either.
    heads = min((paths + trained) / 2, key=lambda own: loss_of(held_out(own)))
    centroids = Centroids.fit(vectors, truth, weights > 0)
    logits, distances = held_out(heads), centroids.distances(vectors)[left_out]

    def loss_with(added: np.ndarray) -> float:
        return loss_of(logits + added)

    tokens, shares = CachedTokens(corpus), rows.weights / rows.weights.mean()
    probe = None
    if len(rows.texts[0]) > 1:
        probe, added = fit_probe(tokens, rows.truth, shares, folds, several, loss_with) or (None, 0)
        logits = logits + added
    taught, groups = truth & weights.any(axis=0)[:, None], np.append(rows.groups, -1 - np.arange(len(names)))
    found = fit_subspaces(tokens, taught, groups, folds, distances, loss_with)
    subspaces, added, unmatched = found or (None, 0, 0)
    logits = logits + added
    lexicon, added = fit_lexicon(*rows._replace(weights=shares), folds, several, loss_with) or (None, 0)
    members = [
        member.with_head(torch.tensor(own[:-1].T), torch.tensor(own[-1]))
        for member, own in zip(averaged(members, members, first_own), heads)
    ]
    committee = Committee(encoder, members, first_own, centroids, lexicon, probe, subspaces)
    return committee, Scores(logits + added, distances + unmatched)
