"""A small network and a linear model. They run on NumPy, as importing torch takes longer than most fits."""

from itertools import pairwise
from typing import Self

import numpy as np

from lora_ens.boosting.learner import State
from lora_ens.boosting.learners.stacking.base import BaseModel, Folded
from lora_ens.boosting.ridge import fit_ridge
from lora_ens.confidence import Array

PENALTIES = np.logspace(-3, 4, 8)
LEARNING_RATE, WEIGHT_DECAY, WARM_UP = 0.02, 0.05, 30
MOMENTUM, MEMORY = 0.9, 0.95  # Adam's betas
CHECKS = 10
SOFT_LIMIT = 4.0  # standard deviations


class Linear(BaseModel):
    """One fit on all rows stands for every fold's, as it varies little."""

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        self.folds = len(rows.numbers)
        self.coefficients, errors = fit_ridge(
            rows.x.astype(float), rows.y, rows.weights, rows.folds, PENALTIES
        )
        return rows.y - errors

    def predict_one(self, fold: int, x: np.ndarray) -> Array:
        return x @ self.coefficients[:-1] + self.coefficients[-1]

    def state(self) -> State:
        return {"coefficients": self.coefficients, "folds": self.folds}

    def restore(self, state: State, features: int) -> Self:
        self.coefficients, self.folds = state["coefficients"], state["folds"]
        return self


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


class Networks(BaseModel):
    """Two hidden layers. The folds train as one batch, and keep the same step: the best on held-out rows."""

    def fit(self, rows: Folded, random: np.random.Generator) -> Array:
        thousands, width = len(rows.y) / 1000, 64
        steps, batch = (
            int(np.clip(1200 * thousands**0.5, 100, 12_000)),
            int(np.clip(64 * thousands**0.35, 32, 256)),
        )
        self.folds, self.sizes = len(rows.numbers), [rows.x.shape[1], width, width, 1]
        count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.sizes))
        flat, gradient, first, second = np.zeros((4, self.folds, count), np.float32)
        layers, gradients = _layers(flat, self.sizes), _layers(gradient, self.sizes)
        for layer in layers:
            layer[:] = random.normal(size=layer.shape) / np.sqrt(layer.shape[1])
        x, y = _softened(rows.x), rows.y.astype(np.float32)
        shares = [weights / weights.sum() for weights in map(rows.weights_without, rows.numbers)]
        least, best = np.inf, (flat.copy(), rows.y)
        for part in np.array_split(np.arange(steps), CHECKS):
            drawn = np.stack([random.choice(len(y), (len(part), batch), p=own) for own in shares], axis=1)
            for step, picked in zip(part.tolist(), drawn):
                backpropagate(layers, x[picked], y[picked], gradients)
                first *= MOMENTUM
                first += gradient
                second *= MEMORY
                second += np.square(gradient, out=gradient)
                rate = LEARNING_RATE * min((step + 1) / WARM_UP, 1 - step / steps) / max(1, thousands) ** 0.25
                flat *= 1 - rate * WEIGHT_DECAY
                flat -= rate * (1 - MOMENTUM) / (1 - MEMORY) ** 0.5 * first / (np.sqrt(second) + 1e-8)
            # A dead unit's moments decay into subnormal numbers, on which arithmetic is slow.
            first[np.abs(first) < 1e-12], second[second < 1e-20] = 0, 0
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
