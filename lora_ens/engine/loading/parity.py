"""The check at load that the engine gives the log-probabilities of Transformers' own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from lora_ens.engine.forward import forward
from lora_ens.engine.tree import Tree
from lora_ens.errors import LoraEnsError

if TYPE_CHECKING:
    from lora_ens.engine.backbone import Backbone

# Two branches of one tree, in sixteenths of the vocabulary. A layer that mixes tokens outside attention
# would mix the branches.
BRANCHES = [[1, 3, 5, 7], [1, 3, 9, 11]]
TOLERANCE, ROUNDED_TOLERANCE = 0.005, 0.2  # in standard deviations of the log-probabilities


@contextmanager
def keeping_parity(backbone: "Backbone", model: Any, rounded: bool) -> Iterator[None]:
    """Around the patching of `model`."""
    tokens = torch.tensor(BRANCHES, device=backbone.device) * len(backbone.head.weight) // 16
    expected = model(input_ids=tokens, use_cache=False).logits.flatten(0, 1).log_softmax(dim=1)
    yield
    trie = (tree := Tree([0])).tries[0]
    nodes = [node for branch in tokens.tolist() for node in trie.add(branch, wanted=len(branch))]
    forward(backbone, None, [tree])
    ours = torch.cat([own for _, own in backbone.head.logprobs(torch.stack([trie.states[n] for n in nodes]))])
    allowed = (ROUNDED_TOLERANCE if rounded else TOLERANCE) * expected.std().clamp(min=0.1)
    if not (gap := (ours - expected).abs().max()) <= allowed:
        raise LoraEnsError(f"its log-probabilities differ from Transformers' by {gap:.2g}.")
