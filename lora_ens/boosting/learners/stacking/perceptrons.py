"""Small networks. They run on NumPy, as importing torch takes longer than most fits."""

from itertools import pairwise
from typing import Self

import numpy as np

from lora_ens.boosting.learner import State
from lora_ens.boosting.learners.stacking.base import BaseModel, Folded
from lora_ens.confidence import Array

LEARNING_RATE, WEIGHT_DECAY, WARM_UP = 0.045, 0.03, 15
MOMENTUM, MEMORY = 0.9, 0.95  # Adam's betas
CHECKS = 8  # of the held-out loss. The optimiser's bases are renewed as often.
BASIS_ROWS, MAX_ROTATED = 400, 128  # a layer with more inputs keeps their own axes
SOFT_LIMIT = 4.0  # standard deviations


def _softened(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(1 + (x / SOFT_LIMIT) ** 2)


def _layers(flat: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Views of [folds, parameters] as [folds, inputs + 1, outputs], with the bias last."""
    shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
    parts = np.split(flat, np.cumsum([a * b for a, b in shapes])[:-1], axis=1)
    return [part.reshape(len(flat), *shape) for part, shape in zip(parts, shapes)]


def activations(layers: list[np.ndarray], x: np.ndarray) -> list[np.ndarray]:
    """The input, each hidden layer after its ReLU, and the output."""
    found = [x]
    for layer in layers:
        z = found[-1] @ layer[..., :-1, :]
        z += layer[..., -1:, :]
        found.append(z if layer is layers[-1] else np.maximum(z, 0, out=z))
    return found


def backpropagate(layers: list[np.ndarray], x: np.ndarray, y: np.ndarray, out: list[np.ndarray]) -> None:
    """Write into `out` the gradient of half the mean squared error."""
    *inputs, output = activations(layers, x)
    delta = (output - y[..., None]) / x.shape[1]
    for number in reversed(range(len(layers))):
        np.matmul(inputs[number].mT, delta, out=out[number][:, :-1])
        delta.sum(axis=1, out=out[number][:, -1])
        if number:
            delta = delta @ layers[number][:, :-1].mT
            delta *= inputs[number] > 0


class Soap:
    """Adam in the eigenbasis of each layer's inputs: one-sided SOAP (Vyas et al. 2024).

    Plain Adam crawls where columns are correlated, as a table's often are.
    """

    def __init__(self, folds: int, count: int, sizes: list[int]) -> None:
        self.first, self.second, self.scratch = np.zeros((3, folds, count), np.float32)
        self.firsts, self.seconds, self.scratches = (
            _layers(own, sizes) for own in (self.first, self.second, self.scratch)
        )
        self.bases: dict[int, np.ndarray] = {}

    def renew(self, inputs: list[np.ndarray]) -> None:
        """Take each layer's basis from these inputs, and carry the moments over to it."""
        # A dead unit's moments decay into subnormal numbers, on which arithmetic is slow.
        self.first[np.abs(self.first) < 1e-12], self.second[self.second < 1e-20] = 0, 0
        for number, own in enumerate(inputs):
            if own.shape[-1] <= MAX_ROTATED:
                own = np.pad(own, ((0, 0), (0, 0), (0, 1)), constant_values=1)
                basis = np.linalg.eigh(own.mT @ own)[1]
                turn, self.bases[number] = basis.mT @ self.bases.get(number, basis), basis
                self.firsts[number][:] = turn @ self.firsts[number]
                self.seconds[number][:] = turn**2 @ self.seconds[number]

    def precondition(self, gradients: list[np.ndarray], rate: float) -> None:
        """Turn the gradients into the step, in place."""
        for number, (own, out) in enumerate(zip(gradients, self.scratches)):
            out[:] = self.bases[number].mT @ own if number in self.bases else own
        self.first *= MOMENTUM
        self.first += self.scratch
        self.second *= MEMORY
        self.second += np.square(self.scratch, out=self.scratch)
        np.divide(self.first, np.sqrt(self.second) + 1e-6, out=self.scratch)
        self.scratch *= rate * (1 - MOMENTUM) / (1 - MEMORY) ** 0.5
        for number, (own, out) in enumerate(zip(self.scratches, gradients)):
            out[:] = self.bases[number] @ own if number in self.bases else own


class Networks(BaseModel):
    """Two hidden layers. The folds train as one batch, and keep the same step: the best on held-out rows."""

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        thousands = len(rows.y) / 1000
        width, steps = 48 if thousands < 2 else 64, int(np.clip(420 * thousands**0.7, 100, 8000))
        batch = int(np.clip(64 * thousands**0.35, 32, 256))
        self.folds, self.sizes = len(rows.numbers), [rows.x.shape[1], width, width, 1]
        count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.sizes))
        flat, change = np.zeros((2, self.folds, count), np.float32)
        layers, changes = _layers(flat, self.sizes), _layers(change, self.sizes)
        for layer in layers:
            layer[:] = random.normal(size=layer.shape) / np.sqrt(layer.shape[1])
        x, y, optimiser = _softened(rows.x), rows.y.astype(np.float32), Soap(self.folds, count, self.sizes)
        shares = [weights / weights.sum() for weights in map(rows.weights_without, rows.numbers)]
        least, best = np.inf, (flat.copy(), rows.y)
        for part in np.array_split(np.arange(steps), CHECKS):
            drawn = np.stack([random.choice(len(y), (len(part), batch), p=own) for own in shares])
            optimiser.renew(activations(layers, x[drawn.reshape(self.folds, -1)[:, :BASIS_ROWS]])[:-1])
            for step, picked in zip(part.tolist(), drawn.swapaxes(0, 1)):
                backpropagate(layers, x[picked], y[picked], changes)
                rate = LEARNING_RATE * min((step + 1) / WARM_UP, 1 - step / steps) / max(1, thousands) ** 0.25
                optimiser.precondition(changes, rate)
                flat *= 1 - rate * WEIGHT_DECAY
                flat -= change
            self.parameters = flat
            held_out = self.predict(rows.x, rows.folds)
            if (loss := float(rows.weights @ (rows.y - held_out) ** 2)) < least:
                least, best = loss, (flat.copy(), held_out)
        self.parameters, held_out = best
        return held_out

    def predict_one(self, fold: int, x: np.ndarray) -> Array:
        layers = _layers(self.parameters[fold : fold + 1].astype(float), self.sizes)
        return activations(layers, _softened(x))[-1][0, :, 0]

    def state(self) -> State:
        return {"parameters": self.parameters, "sizes": self.sizes}

    def restore(self, state: State, features: int) -> Self:
        self.parameters, self.sizes, self.folds = (
            state["parameters"],
            state["sizes"],
            len(state["parameters"]),
        )
        return self
