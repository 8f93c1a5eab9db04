"""The check at load that the engine gives the log-probabilities of Transformers' own forward pass."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lora_ens.engine.forward import forward
from lora_ens.engine.tree import Tree
from lora_ens.errors import LoraEnsError

if TYPE_CHECKING:
    from lora_ens.engine.backbone import Backbone

# Two branches of one tree: a layer that mixes tokens outside attention would mix the branches.
SEQUENCES = [[50, 61, 72, 83], [50, 61, 94, 45]]
TOLERANCE, ROUNDED_TOLERANCE = 0.005, 0.2  # in standard deviations of the log-probabilities


@torch.no_grad()
def reference(model: Any, device: torch.device) -> Tensor:
    logits = model(input_ids=torch.tensor(SEQUENCES, device=device), use_cache=False).logits
    return logits.flatten(0, 1).log_softmax(dim=1)


@torch.no_grad()
def require_parity(backbone: "Backbone", expected: Tensor, rounded: bool) -> None:
    trie = (tree := Tree([0])).tries[0]
    nodes = [node for tokens in SEQUENCES for node in trie.add(tokens, wanted=len(tokens))]
    forward(backbone, None, [tree])
    ours = torch.cat([own for _, own in backbone.head.logprobs(torch.stack([trie.states[n] for n in nodes]))])
    if (
        not (gap := (ours - expected).abs().max())
        <= (ROUNDED_TOLERANCE if rounded else TOLERANCE) * expected.std()
    ):
        raise LoraEnsError(f"its log-probabilities differ from Transformers' by {gap:.2g}")
