"""Small networks that end in a mean and a sigma."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ens.boosting.features import encode, fit_encoding
from lora_ens.boosting.learner import CrossFitted, Normal, State, Targets, fold_numbers
from lora_ens.boosting.learners.sequences import encode_sequences, fit_sequence_encoding
from lora_ens.settings import require_number

MIN_SIGMA = 0.01  # of a standardised target
BATCH_SIZE, MAX_BATCHES_AN_EPOCH = 32, 16
PATIENCE = 20  # epochs
VALIDATION_FOLDS = 6
ROWS_AT_ONCE = 4096


def mean_and_sigma(outputs: Tensor) -> tuple[Tensor, Tensor]:
    return outputs[..., 0], F.softplus(outputs[..., 1]) + MIN_SIGMA


def negative_log_likelihood(mean: Tensor, sigma: Tensor, y: Tensor) -> Tensor:
    return sigma.log() + ((y - mean) / sigma) ** 2 / 2


class _Network(CrossFitted):
    """Trained on the normal likelihood, keeping the best epoch on some groups that are set aside."""

    epochs: int
    learning_rate: float

    @abstractmethod
    def _fit_encoding(self, inputs: Any) -> State: ...

    @abstractmethod
    def _encode(self, encoding: State, inputs: Any) -> np.ndarray: ...

    @abstractmethod
    def _build(self, features: int) -> nn.Module: ...

    def _fit_one(self, inputs: Any, targets: Targets, random: np.random.Generator) -> State:
        require_number("epochs", self.epochs, 1, whole=True)
        encoding = self._fit_encoding(inputs)
        x, y, weights = (
            torch.tensor(values, dtype=torch.float32)
            for values in (self._encode(encoding, inputs), targets.y, targets.weights)
        )
        folds = fold_numbers(targets.groups, VALIDATION_FOLDS, random)
        checked = np.flatnonzero(folds == folds.max())
        trained = np.flatnonzero(folds < folds.max()) if folds.max() else checked

        def loss(rows: np.ndarray) -> Tensor:
            return (
                weights[rows] * negative_log_likelihood(*mean_and_sigma(network(x[rows])), y[rows])
            ).mean()

        with torch.random.fork_rng([]), torch.enable_grad():
            torch.default_generator.manual_seed(int(random.integers(2**31)))
            network = self._build(x.shape[-1])
            optimizer = torch.optim.AdamW(network.parameters(), self.learning_rate, fused=True)
            best, best_epoch, kept = torch.inf, 0, _weights(network)
            batches = min(MAX_BATCHES_AN_EPOCH, -(-len(trained) // BATCH_SIZE))
            for epoch in range(self.epochs):
                network.train(len(trained) > 1)  # batch norm needs two rows
                for rows in np.array_split(random.permutation(trained), batches):
                    optimizer.zero_grad()
                    loss(rows).backward()
                    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                    optimizer.step()
                network.eval()
                with torch.no_grad():
                    if (now := loss(checked).item()) < best:
                        best, best_epoch, kept = now, epoch, _weights(network)
                if epoch - best_epoch >= PATIENCE:
                    break
        return {"encoding": encoding, "weights": kept}

    @torch.no_grad()
    def _predict_one(self, model: State, inputs: Any) -> Normal:
        x = torch.tensor(self._encode(model["encoding"], inputs), dtype=torch.float32)
        with torch.device("meta"):
            network = self._build(x.shape[-1]).eval()
        network.load_state_dict({name: torch.tensor(w) for name, w in model["weights"].items()}, assign=True)
        outputs = torch.cat([network(part) for part in x.split(ROWS_AT_ONCE)]).double()
        return Normal(*(values.numpy() for values in mean_and_sigma(outputs)))


def _weights(network: nn.Module) -> State:
    return {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}


@dataclass(eq=False, repr=False)
class GaussianMLP(_Network):
    """For columns of numbers and categories. `components` first reduces them by PCA."""

    hidden: tuple[int, ...] = (24, 16)
    dropout: float = 0.1
    components: int | None = None
    epochs: int = 300
    learning_rate: float = 0.01
    folds: int = 5

    def _fit_encoding(self, inputs: pd.DataFrame) -> State:
        return fit_encoding(inputs, self.components)

    def _encode(self, encoding: State, inputs: pd.DataFrame) -> np.ndarray:
        return encode(encoding, inputs, bounded=True)

    def _build(self, features: int) -> nn.Module:
        sizes, network = [features, *self.hidden], nn.Sequential()
        for inputs, outputs in zip(sizes, self.hidden):
            network.extend(
                [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(self.dropout)]
            )
        return network.append(nn.Linear(sizes[-1], 2))


@dataclass(eq=False, repr=False)
class GaussianLSTM(_Network):
    """For cells that each hold a sequence of numbers, vectors or labels, of any length."""

    hidden: int = 16
    dropout: float = 0.1
    epochs: int = 300
    learning_rate: float = 0.01
    folds: int = 5

    def _fit_encoding(self, inputs: pd.DataFrame) -> State:
        return fit_sequence_encoding(inputs)

    def _encode(self, encoding: State, inputs: pd.DataFrame) -> np.ndarray:
        return encode_sequences(encoding, inputs)

    def _build(self, features: int) -> nn.Module:
        return _Recurrent(features, self.hidden, self.dropout)


class _Recurrent(nn.Module):
    def __init__(self, features: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, hidden, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * hidden, 2))

    def forward(self, x: Tensor) -> Tensor:
        """From the last state and the mean state. A step's last feature is 1, and 0 in the padding."""
        states, real = self.lstm(x)[0], x[:, :, -1:]
        lengths = real.sum(dim=1)
        last = states[torch.arange(len(x)), lengths[:, 0].long() - 1]
        return self.head(torch.cat([last, (states * real).sum(dim=1) / lengths], dim=1))
