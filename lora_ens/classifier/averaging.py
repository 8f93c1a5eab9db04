"""Adapters below the top blocks, which members train apart and then share.

Members that start alike stay close, so the mean of their weights predicts about as well as all of them (a
model soup; Wortsman et al. 2022), and reads a text once.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lora_ens.engine.encoding.encoder import Encoder
from lora_ens.engine.frozen import block_of
from lora_ens.engine.member import Member
from lora_ens.training.heads import first_adapted

# Tokens times adapted blocks. A wider backbone gets as many, as it is chosen for accuracy over time.
TRAINING_BUDGET = 80_000
MIN_ROWS = 400  # fewer seldom gain from more blocks


def first_trained(encoder: Encoder, rows: int, tokens: int) -> int:
    """The top half, as lower blocks gain little, or as much of it as the budget allows."""
    blocks = min(encoder.depth // 2, TRAINING_BUDGET // tokens)
    return min(encoder.depth - blocks * (rows >= MIN_ROWS), first_adapted(encoder, None))


def averaged(members: Sequence[Member], among: Sequence[Member], below: int) -> list[Member]:
    """Below that block, each of `members` gets the mean of the factors `among` those."""
    means = {}
    for layer in filter(lambda own: block_of(own) < below, members[0].weights):
        a, b = (torch.stack(own).mean(dim=0) for own in zip(*(member.weights[layer] for member in among)))
        means[layer] = a, b
    return [replace(member, weights=member.weights | means) for member in members]
