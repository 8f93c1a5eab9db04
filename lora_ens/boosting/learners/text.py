"""Text as a modality: a Gaussian head on the frozen backbone, alone or with a LoRA modality adapter."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lora_ens.boosting.features import is_gap
from lora_ens.boosting.learner import CrossFitted, Normal, State, Targets, fold_numbers
from lora_ens.boosting.learners.embedding import Embedder, embedder_for
from lora_ens.boosting.learners.networks import MIN_SIGMA, mean_and_sigma, negative_log_likelihood
from lora_ens.boosting.ridge import fit_ridge
from lora_ens.data.progress import progress
from lora_ens.engine.batching import pack
from lora_ens.engine.member import Member
from lora_ens.engine.stack import Stack
from lora_ens.errors import LoraEnsError
from lora_ens.settings import DEFAULT_BACKBONE, AdapterSettings, TrainSettings
from lora_ens.training.optimising import learning_rate

PENALTIES = np.logspace(0, 6, 13)
PENALTY_FOLDS = 4
HEAD_RATE = 0.2  # of the adapter's: the head starts fitted, and its weights are small


def gaussian_head(x: np.ndarray, targets: Targets, random: np.random.Generator) -> np.ndarray:
    """[columns + 1, 2]: ridge regressions for the mean and for sigma, with the bias last."""
    folds = fold_numbers(targets.groups, PENALTY_FOLDS, random)
    mean, errors = fit_ridge(x, targets.y, targets.weights, folds, PENALTIES)
    # The inverse of softplus, at the sigma that an error of this size suggests, drawn towards the usual.
    sizes = (np.abs(errors) + np.abs(errors).mean()) * np.sqrt(np.pi / 8) + MIN_SIGMA
    sigma, _ = fit_ridge(x, sizes + np.log(-np.expm1(-sizes)), targets.weights, folds, PENALTIES)
    return np.column_stack([mean, sigma]).astype(np.float32)


def beta_nll(mean: Tensor, sigma: Tensor, y: Tensor) -> Tensor:
    """Weighting by sigma keeps hard rows from being written off as noise."""
    return negative_log_likelihood(mean, sigma, y) * sigma.detach()


@dataclass(eq=False, repr=False)
class TextHead(CrossFitted):
    """A linear head on cached features of the bare backbone. A modality's columns are read as one text."""

    backbone: str = DEFAULT_BACKBONE
    folds: int = 5

    @property
    def _embedder(self) -> Embedder:
        return embedder_for(str(self.backbone))

    def _inputs(self, frame: pd.DataFrame) -> np.ndarray:
        texts = ("\n".join(str(c) for c in cells if not is_gap(c)) for cells in frame.itertuples(index=False))
        return np.fromiter(map(self._embedder.tokens, texts, frame.index), object)

    def _fit_one(self, inputs: np.ndarray, targets: Targets, random: np.random.Generator) -> State:
        vectors = self._embedder.vectors(list(inputs))
        centre, spread = vectors.mean(axis=0), vectors.std(axis=0) + 1e-3
        head = gaussian_head((vectors - centre) / spread, targets, random)
        backbone = self._embedder.backbone
        self.backbone = backbone.name  # a local folder must be found from any working directory
        return {"centre": centre, "spread": spread, "head": head, "fingerprint": backbone.fingerprint}

    def _stack(self, model: State) -> Stack | None:
        return None

    def _predict_one(self, model: State, inputs: np.ndarray) -> Normal:
        self._embedder.backbone.require_same(model["fingerprint"], str(self.backbone), "This text modality")
        vectors = torch.tensor(self._embedder.vectors(list(inputs), self._stack(model)))
        outputs = _apply(model, torch.tensor(model["head"]), vectors)
        return Normal(*(values.double().numpy() for values in outputs))


@dataclass(eq=False, repr=False)
class TextAdapter(TextHead):
    """A LoRA adapter, trained with the head, which starts as `TextHead` would end."""

    rank: int = 8
    epochs: int = 1
    batch_size: int = 8
    learning_rate: float = 5e-4
    folds: int = 2

    def _fresh(self, name: str) -> Member:
        return Member.fresh(name, self._embedder.backbone, AdapterSettings(self.rank, 2 * self.rank))

    def _stack(self, model: State) -> Stack:
        weights = {layer: (torch.tensor(a), torch.tensor(b)) for layer, (a, b) in model["adapter"].items()}
        return Stack(self._embedder.backbone, [replace(self._fresh("text"), weights=weights)])

    @torch.enable_grad()
    def _fit_one(self, inputs: np.ndarray, targets: Targets, random: np.random.Generator) -> State:
        settings = TrainSettings(self.epochs, self.batch_size, self.learning_rate)
        model, embedder = super()._fit_one(inputs, targets, random), self._embedder
        stack = Stack(embedder.backbone, [self._fresh(f"text-{random.integers(2**31)}")])
        head, y, weights = (
            torch.tensor(values, dtype=torch.float32, device=embedder.backbone.device)
            for values in (model["head"], targets.y, targets.weights)
        )
        parameters = [parameter.requires_grad_() for parameter in (head, *stack.parameters())]
        optimizer = torch.optim.AdamW([{"params": parameters[:1]}, {"params": parameters[1:]}], fused=True)
        count = -(-len(y) // settings.batch_size)
        batches = [
            rows for _ in range(self.epochs) for rows in np.array_split(random.permutation(len(y)), count)
        ]
        with progress("Training the text adapter, step", len(batches)) as advance:
            for step, batch in enumerate(batches):
                for rows in pack(
                    batch.tolist(), lambda row: len(inputs[row]), embedder.backbone.attention.pass_tokens
                ):
                    mean, sigma = _apply(model, head, embedder.pooled(list(inputs[rows]), stack))
                    losses = beta_nll(mean, sigma, y[rows]) * weights[rows]
                    (losses.sum() / len(batch)).backward()
                if not torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm).isfinite():
                    raise LoraEnsError(f"The text adapter diverged at step {step + 1}. Lower learning_rate.")
                for group, share in zip(optimizer.param_groups, (HEAD_RATE, 1)):
                    group["lr"] = share * learning_rate(step, len(batches), settings)
                optimizer.step()
                optimizer.zero_grad()
                advance(1)
        adapter = {layer: [a.numpy(), b.numpy()] for layer, (a, b) in stack.unstack()[0].weights.items()}
        return model | {"head": head.detach().cpu().numpy(), "adapter": adapter}


def _apply(model: State, head: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """`head` is [hidden + 1, 2], with the bias last."""
    x = (vectors - vectors.new_tensor(model["centre"])) / vectors.new_tensor(model["spread"])
    return mean_and_sigma(x @ head[:-1] + head[-1])
