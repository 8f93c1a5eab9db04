"""Text as a modality: adapters with Gaussian heads on one encoder, each of which leaves out a fold."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lora_ens.boosting.features import is_gap
from lora_ens.boosting.learner import Codes, Learner, Normal, State, Targets, fold_numbers
from lora_ens.boosting.learners.networks import mean_and_sigma
from lora_ens.boosting.learners.ngram_blend import Blend
from lora_ens.boosting.learners.text import beta_nll, gaussian_head
from lora_ens.confidence import Array
from lora_ens.data.tokenization.ngrams import Vocabulary
from lora_ens.engine.encoding.corpus import CachedCorpus, Corpus
from lora_ens.engine.encoding.encoder import Encoder, shared_encoder
from lora_ens.engine.stack import Stack
from lora_ens.settings import DEFAULT_ENCODER, TrainSettings, require_number
from lora_ens.training.heads import first_adapted, fresh_member, outputs_of, standardising, train_with_heads

HEAD_RATE = 1
# Where length correlates more with the target, batches of similar length would each pull one way.
MAX_LENGTH_CORRELATION = 0.15


def _cells(frame: pd.DataFrame) -> list[list[str]]:
    return [["" if is_gap(cell) else str(cell) for cell in row] for row in frame.itertuples(index=False)]


def _texts(frame: pd.DataFrame) -> list[str]:
    return list(map(" ".join, _cells(frame)))


@dataclass(eq=False, repr=False)
class TextEncoder(Learner):
    """A modality's columns are read as one text."""

    backbone: str = DEFAULT_ENCODER
    rank: int = 8
    first_block: int | None = None
    epochs: int = 1
    batch_size: int = 8
    learning_rate: float = 2e-3
    folds: int = 3

    def _corpus(self, frame: pd.DataFrame, kind: type[Corpus] = Corpus) -> Corpus:
        self.encoder_: Encoder = shared_encoder(self.backbone)  # held, so that it stays loaded
        return kind(
            self.encoder_,
            self.encoder_.windowing(_cells(frame)),
            first_adapted(self.encoder_, self.first_block),
        )

    def fit_held_out(self, frame: pd.DataFrame, targets: Targets, random: np.random.Generator) -> Normal:
        require_number("folds", self.folds, 2, 100, whole=True)
        settings = TrainSettings(self.epochs, self.batch_size, self.learning_rate)
        corpus, self.folds_ = (
            self._corpus(frame, CachedCorpus),
            fold_numbers(targets.groups, self.folds, random),
        )
        kept, encoder = self.folds_ != np.unique(self.folds_)[:, None], corpus.encoder
        [bare] = corpus.vectors(None, range(len(frame)))
        basis, y = standardising(bare), torch.tensor(targets.y, dtype=torch.float32, device=encoder.device)
        x = (bare @ basis[:-1] + basis[-1])[:, :-1] * (spread := np.sqrt(encoder.width))
        heads = np.stack([gaussian_head(x[rows], targets.of(rows), random) for rows in kept])
        heads[:, :-1] *= spread

        def loss(outputs: Tensor, rows: list[int]) -> Tensor:
            return beta_nll(*mean_and_sigma(outputs), y[rows])

        (of_lengths, shared), (_, of_y) = np.cov(corpus.sizes, targets.y)
        by_length = bool(shared**2 < MAX_LENGTH_CORRELATION**2 * of_lengths * of_y)
        adapters, trained = [], []
        for head, rows in zip(basis @ heads, kept):  # in turn, so that none reads the fold that it leaves out
            fresh = fresh_member(f"text-{random.integers(2**31)}", encoder, corpus.first_block, self.rank)
            weights = rows * targets.weights[None]
            [member], [head] = train_with_heads(
                corpus, [fresh], head[None], basis, weights, loss, settings, HEAD_RATE, by_length
            )
            adapters.append({layer: [a.numpy(), b.numpy()] for layer, (a, b) in member.weights.items()})
            trained.append(head)
        self.backbone = encoder.name  # a local folder must be found from any working directory
        self.state_: State = {
            "adapters": adapters,
            "heads": np.stack(trained),
            "fingerprint": encoder.fingerprint,
        }
        held_out = self._held_out(corpus, self.folds_)
        self.blend_ = Blend.fit(_texts(frame), held_out.mean, targets, self.folds_)
        return self._blended(frame, held_out, self.folds_)

    def _blended(self, frame: pd.DataFrame, own: Normal, folds: Codes | None = None) -> Normal:
        return own._replace(mean=self.blend_(_texts(frame), own.mean, folds)) if self.blend_ else own

    def _predicted(self, corpus: Corpus, members: slice, rows: Codes) -> Normal:
        """[members, rows], each."""
        corpus.encoder.require_same(self.state_["fingerprint"], str(self.backbone), "This text modality")
        fresh = fresh_member("text", corpus.encoder, corpus.first_block, self.rank)
        adapters = [
            replace(
                fresh, weights={layer: (torch.tensor(a), torch.tensor(b)) for layer, (a, b) in own.items()}
            )
            for own in self.state_["adapters"][members]
        ]
        outputs = outputs_of(
            corpus.vectors(Stack(corpus.encoder, adapters), rows.tolist()), self.state_["heads"][members]
        )
        return Normal(*(own.double().numpy() for own in mean_and_sigma(torch.tensor(outputs))))

    def _held_out(self, corpus: Corpus, folds: Codes) -> Normal:
        found = np.empty((2, 1, len(folds)))
        for fold in np.unique(folds):
            found[..., folds == fold] = self._predicted(
                corpus, slice(fold, fold + 1), np.flatnonzero(folds == fold)
            )
        return Normal(*found[:, 0])

    def predict(self, frame: pd.DataFrame) -> Normal:
        each = self._predicted(self._corpus(frame), slice(None), np.arange(len(frame)))
        return self._blended(frame, Normal.mixture(list(map(Normal, *each))))

    def held_out_mean(self, frame: pd.DataFrame, rows: Codes) -> Array:
        folds = self.folds_[rows]
        return self._blended(frame, self._held_out(self._corpus(frame), folds), folds).mean

    def state(self) -> State:
        return self.state_ | {"blend": self.blend_}

    def restore(self, state: State) -> Self:
        self.state_, saved = state, state.get("blend")
        self.blend_ = Blend(Vocabulary(*saved[0]), *saved[1:]) if saved else None
        return self
