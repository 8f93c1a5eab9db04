"""An input as one vector, from the bare backbone's first blocks. No change of members alters it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from lora_ens.confidence import Array
from lora_ens.confidence.novelty import Novelty, Vectors
from lora_ens.data import Example
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.batching import pack
from lora_ens.engine.forward import forward
from lora_ens.engine.tree import Tree

DEPTH = 0.25  # of the blocks. Deeper states tell shifts apart no better.
CONTEXT_TOKENS = 96
ROWS_AT_ONCE = 1024


@torch.no_grad()
def _mean_states(backbone: Backbone, inputs: Sequence[tuple[Tokens, ...]]) -> np.ndarray:
    """[inputs, parts * hidden]. An end marker takes the first position, whose state is unlike any other."""
    depth, end = max(1, round(DEPTH * backbone.depth)), backbone.tokenizer.eos_token_id
    means = []
    for batch in pack(inputs, lambda parts: sum(map(len, parts)), backbone.attention.pass_tokens):
        trees = [Tree([0]) for _ in batch]
        for tree, parts in zip(trees, batch):
            tree.tries[0].add((end, *chain(*parts)), wanted=sum(map(len, parts)))
        forward(backbone, None, trees, depth=depth)
        states = torch.stack([state for tree in trees for state in tree.tries[0].states.values()]).cpu()
        by_part = states.split([len(part) for parts in batch for part in parts])
        means.append(torch.stack([own.mean(dim=0) for own in by_part]).view(len(batch), -1))
    return torch.cat(means).numpy()


def embed(backbone: Backbone, encoder: Encoder, examples: Sequence[Example], with_context: bool) -> Vectors:
    """The mean state over each prompt and, `with_context`, beside it that over its context's start."""
    room = backbone.positions // 2 - 1

    def parts(example: Example) -> tuple[Tokens, ...]:
        example = encoder.template.as_read(example)
        question, kept = encoder.question(example)[-room:], min(room, CONTEXT_TOKENS)
        if not with_context:
            return (question,)
        return question, encoder.continuation(example.context[: 10 * kept] or " ", first=True)[:kept]

    inputs = list(map(parts, examples))
    numbers = {own: number for number, own in enumerate(dict.fromkeys(inputs))}
    values = _mean_states(backbone, list(numbers))[[numbers[own] for own in inputs]]
    return Vectors(values, np.array([len(own[-1]) for own in inputs]))


@dataclass(frozen=True)
class Detector:
    """What an ensemble knows of familiar input."""

    novelty: Novelty
    with_context: bool  # where prompts repeat, it is the context that varies
    precision: str  # of the backbone. Another shifts the distances, until the next calibration.

    @classmethod
    def from_saved(cls, saved: dict) -> "Detector":
        return cls(Novelty.from_saved(saved["novelty"]), saved["with_context"], saved["precision"])

    def distances(self, backbone: Backbone, encoder: Encoder, examples: Sequence[Example]) -> Array:
        chunks = (examples[start : start + ROWS_AT_ONCE] for start in range(0, len(examples), ROWS_AT_ONCE))
        found = (self.novelty.distances(embed(backbone, encoder, own, self.with_context)) for own in chunks)
        return np.concatenate([[], *found])
