"""Attention for long lanes, in memory that grows with their length and not with its square."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.language.tree import Lane, Tree

MAX_MASK_CELLS = 2048**2
QUERIES_AT_A_TIME = 256

Fetch = Callable[[Tree, list[int]], Sequence[Tensor]]  # the context's and the addresses' keys and values


def are_long(trees: Sequence[Tree]) -> bool:
    """Whether a mask for all of a lane's queries would be too large."""
    sizes = (tree.width * (tree.start + len(lane.tokens)) for tree in trees for lane in tree.lanes.values())
    return max(sizes) > MAX_MASK_CELLS


class Long:
    def __init__(self, trees: Sequence[Tree], starts: Mapping[Lane, int]) -> None:
        lanes = [(tree, lane) for tree in trees for lane in tree.lanes.values() if lane.unread]
        self.lanes = [
            (tree, lane, lane.unread) for tree, lane in sorted(lanes, key=lambda own: starts[own[1]])
        ]

    def attend(self, query: Tensor, fetch: Fetch, scale: float) -> Tensor:
        """`fetch` gives [heads, tokens, size] each."""
        outputs = []
        for (tree, lane, nodes), queries in zip(self.lanes, query.split([len(own[2]) for own in self.lanes])):
            group = len(queries[0]) // len((held := fetch(tree, lane.addresses))[0])
            keys, values = (x.repeat_interleave(group, dim=0)[None] for x in held)
            # Nodes that hide none before them need no mask, so training keeps none for its backward pass.
            chain = 0 if tree.start or nodes.start else next((n for n in nodes if lane.hidden[n]), len(nodes))
            firsts = sorted({0, *range(chain, len(nodes), QUERIES_AT_A_TIME)})
            for first, end in zip(firsts, [*firsts[1:], len(nodes)]):
                own, mask = nodes[first:end], None
                if end > chain:
                    visible = torch.from_numpy(lane.visible(own, own.stop)).to(query.device)
                    mask = F.pad(visible, (tree.start, 0), value=True)
                key, value = (x[:, :, : tree.start + own.stop] for x in (keys, values))
                output = F.scaled_dot_product_attention(
                    queries[first:end].transpose(0, 1)[None],
                    key,
                    value,
                    mask,
                    is_causal=mask is None,
                    scale=scale,
                )
                outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)
