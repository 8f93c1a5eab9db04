"""The members' adapters, stacked so that they train and run together."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lora_ens.engine.forward_context import Factors
from lora_ens.engine.frozen import FrozenModel
from lora_ens.engine.member import Member


class Stack:
    """A member of lower rank, or without a layer, is padded with zeros, which get no gradient."""

    def __init__(self, backbone: FrozenModel, members: Sequence[Member]) -> None:
        self.members = list(members)
        self.factors: dict[str, Factors] = {}
        for layer, module in backbone.layers.items():
            holders = [(index, member) for index, member in enumerate(members) if layer in member.weights]
            if not holders:
                continue
            rank = max(len(member.weights[layer][0]) for _, member in holders)
            outputs, inputs = module.weight.shape
            shapes = (rank, inputs), (rank, outputs), (1, 1)
            a, b, scale = (torch.zeros(len(members), *shape, device=backbone.device) for shape in shapes)
            for index, member in holders:
                own_a, own_b = member.weights[layer]
                a[index, : len(own_a)], b[index, : len(own_a)] = own_a, own_b.T
                scale[index] = member.scale(layer)
            self.factors[layer] = Factors(a, b, scale)

    def parameters(self) -> list[Tensor]:
        """Each with members along its first axis."""
        return [tensor for factors in self.factors.values() for tensor in (factors.a, factors.b)]

    def unstack(self) -> list[Member]:
        """The members with the stack's present weights."""

        def own(index: int, layer: str, rank: int) -> tuple[Tensor, Tensor]:
            a, b = (tensor.detach()[index, :rank].cpu() for tensor in self.factors[layer][:2])
            return a.clone(), b.T.clone(memory_format=torch.contiguous_format)

        return [
            replace(
                member, weights={layer: own(index, layer, len(a)) for layer, (a, _) in member.weights.items()}
            )
            for index, member in enumerate(self.members)
        ]
