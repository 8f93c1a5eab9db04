"""Ways to make members differ by more than their seeds. Each takes fresh members and returns trained ones."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lora_ens import LoraEnsemble
from lora_ens.data import Example, seed_for, stream
from lora_ens.settings import AdapterSettings, TrainSettings

RANK_FACTORS = 1, 1 / 4, 4, 1 / 2, 2
RATE_FACTORS = 1, 2, 1 / 2, 2**0.5, 2**-0.5  # a wider adapter takes larger steps at the same rate
REPULSION = 3.0  # the weight of each pair's squared cosine, which is about 0.1 without it


@dataclass(frozen=True)
class FitPlan:
    """What an ensemble is to learn, and how."""

    examples: list[Example]
    adapter: AdapterSettings
    training: TrainSettings
    source: dict[str, Any]

    def fit(self, ensemble: LoraEnsemble, member: str | None = None) -> LoraEnsemble:
        options = {"validation": None, "source": self.source, **asdict(self.training)}
        return ensemble.fit(self.examples, members=[member] if member else None, **options)


def bootstrap(ensemble: LoraEnsemble, plan: FitPlan) -> LoraEnsemble:
    """Each member has its own resample of the examples."""
    count = len(plan.examples)
    for name in ensemble.members:
        drawn = stream(name, "bootstrap").integers(count, size=count)
        replace(plan, examples=[plan.examples[n] for n in drawn]).fit(ensemble, name)
    return ensemble


def mixed(ensemble: LoraEnsemble, plan: FitPlan) -> LoraEnsemble:
    """Each member has its own rank and learning rate."""
    usual = plan.adapter
    for seed, name in enumerate(ensemble.members):
        width = RANK_FACTORS[seed % len(RANK_FACTORS)]
        shape = replace(usual, rank=max(1, round(width * usual.rank)), alpha=width * usual.alpha)
        with TemporaryDirectory() as folder:
            LoraEnsemble(ensemble.backbone, 1, seed, **asdict(shape)).save_pretrained(folder)
            ensemble.replace_member(name, Path(folder, name))
    for seed, name in enumerate(ensemble.members):
        rate = RATE_FACTORS[seed % len(RATE_FACTORS)] * plan.training.learning_rate
        replace(plan, training=plan.training.updated(learning_rate=rate)).fit(ensemble, name)
    return ensemble


def squared_cosines(a: Tensor, b: Tensor) -> Tensor:
    """Of the updates b.T @ a: [members, rank, in], [members, rank, out] -> [members, members]."""
    products = (torch.einsum("mri,nsi->mnrs", a, a) * torch.einsum("mro,nso->mnrs", b, b)).sum(dim=(2, 3))
    squares = products.diagonal() + 0.01  # updates start at zero, and end near 3
    return products**2 / squares.outer(squares)


def _repel(optimizer: Optimizer, *_: Any) -> None:
    """Its parameters are each layer's a and b, stacked over members."""
    layers = [squared_cosines(a, b) for a, b in batched(optimizer.param_groups[0]["params"], 2)]
    (REPULSION * torch.stack(layers).mean(dim=0).triu(1).sum()).backward()


def repulsion(ensemble: LoraEnsemble, plan: FitPlan) -> LoraEnsemble:
    """A term in the loss turns the members' updates away from each other."""
    with register_optimizer_step_pre_hook(_repel):
        return plan.fit(ensemble)


def mc_dropout(ensemble: LoraEnsemble, plan: FitPlan) -> LoraEnsemble:
    """One adapter under as many dropout masks. A mask holds for all tokens."""
    names, kept = ensemble.members, 1 - plan.adapter.dropout
    alone = plan.fit(ensemble.with_members(names[:1]))
    with TemporaryDirectory() as folder:
        alone.save_pretrained(folder)
        path = Path(folder, names[0], "adapter_model.safetensors")
        weights = {key: own.clone() for key, own in load_file(path).items()}
        for name in names:
            generator = torch.Generator().manual_seed(seed_for(name, "mask"))
            masked = {
                key: a * (torch.rand(a.shape[1], generator=generator) < kept) / kept
                for key, a in weights.items()
                if ".lora_A." in key
            }
            save_file(weights | masked, path)
            alone.add_member(path.parent, f"mask-of-{name}")
    alone.remove_member(names[0])
    return alone


WAYS: dict[str, Callable[[LoraEnsemble, FitPlan], LoraEnsemble]] = {
    way.__name__: way for way in (bootstrap, mixed, repulsion, mc_dropout)
}
