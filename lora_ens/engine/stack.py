"""The members' adapters, stacked so that they train and run together."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Self

import torch
from torch import Tensor

from lora_ens.engine.forward_context import Factors
from lora_ens.engine.frozen import FrozenModel, block_of
from lora_ens.engine.loading.memory import trim_heap
from lora_ens.engine.member import Member


def blocks_in_common(members: Sequence[Member]) -> int:
    """How many of the lowest blocks all members adapt alike, or not at all. The top one never counts."""
    first, layers = members[0], {layer for member in members for layer in member.weights}

    def alike(member: Member, layer: str) -> bool:
        own, other = member.weights.get(layer), first.weights.get(layer)
        return bool(own and other and all(map(torch.equal, own, other))) and (
            member.scale(layer) == first.scale(layer)
        )

    ordered = sorted(layers, key=block_of)
    unlike = (layer for layer in ordered if not all(alike(member, layer) for member in members))
    return block_of(next(unlike, ordered[-1])) if len(members) > 1 and layers else 0


class Stack:
    """A member of lower rank, or without a layer, is padded with zeros, which get no gradient.

    In the `shared` lowest blocks, the first member's adapter stands for all.
    """

    def __init__(self, backbone: FrozenModel, members: Sequence[Member], shared: int = 0) -> None:
        self.members, self.shared, self.depth = list(members), shared, backbone.depth
        self.factors: dict[str, Factors] = {}
        for layer, module in backbone.layers.items():
            among = members[:1] if block_of(layer) < shared else members
            holders = [(index, member) for index, member in enumerate(among) if layer in member.weights]
            if not holders:
                continue
            rank = max(len(member.weights[layer][0]) for _, member in holders)
            outputs, inputs = module.weight.shape
            shapes = (rank, inputs), (rank, outputs), (1, 1)
            a, b, scale = (torch.zeros(len(among), *shape, device=backbone.device) for shape in shapes)
            for index, member in holders:
                own_a, own_b = member.weights[layer]
                a[index, : len(own_a)], b[index, : len(own_a)] = own_a, own_b.T
                scale[index] = member.scale(layer)
            self.factors[layer] = Factors(a, b, scale)

    def deduplicated(self) -> Self:
        """Turn the members' own tensors into views of these. The stack must not be trained afterwards."""
        for (layer, (a, b, _)), (index, member) in product(self.factors.items(), enumerate(self.members)):
            if (own := member.weights.get(layer)) and (own[0].dtype, own[0].device) == (a.dtype, a.device):
                place = index % len(a), slice(len(own[0]))
                member.weights[layer] = a[place], b[place].T
        trim_heap()
        return self

    def parameters(self) -> list[Tensor]:
        """Each with members along its first axis, which has length 1 in a shared block."""
        return [tensor for factors in self.factors.values() for tensor in (factors.a, factors.b)]

    def copies(self, members: int) -> float:
        """What a token that so many members read costs, in passes of the whole backbone."""
        return (self.shared + members * (self.depth - self.shared)) / self.depth

    def unstack(self) -> list[Member]:
        """The members with the stack's present weights."""

        def own(index: int, layer: str, rank: int) -> tuple[Tensor, Tensor]:
            a, b = (tensor.detach()[index % len(tensor), :rank].cpu() for tensor in self.factors[layer][:2])
            return a.clone(), b.T.clone(memory_format=torch.contiguous_format)

        return [
            replace(
                member, weights={layer: own(index, layer, len(a)) for layer, (a, _) in member.weights.items()}
            )
            for index, member in enumerate(self.members)
        ]
