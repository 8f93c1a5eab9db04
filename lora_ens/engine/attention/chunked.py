"""Dense attention for one trie at a time, in memory that grows with its length and not with the square."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ens.engine.attention.interface import Starts, sdpa
from lora_ens.engine.tree import Tree

MAX_MASK_CELLS = 2048**2
QUERIES_AT_A_TIME = 256

Fetch = Callable[[Tree, list[int]], Sequence[Tensor]]  # the context's and the addresses' keys and values


def are_long(trees: Sequence[Tree]) -> bool:
    """Whether a mask for all of a trie's queries would be too large."""
    sizes = (tree.width * (tree.start + len(trie.tokens)) for tree in trees for trie in tree.tries.values())
    return max(sizes) > MAX_MASK_CELLS


class ChunkedLayout:
    def __init__(self, trees: Sequence[Tree], starts: Starts, softcap: float | None) -> None:
        self.softcap = softcap
        tries = [(tree, trie) for tree in trees for trie in tree.tries.values() if trie.pending]
        self.tries = [
            (tree, trie, trie.pending) for tree, trie in sorted(tries, key=lambda own: starts[own[1]])
        ]

    def attend(self, query: Tensor, fetch: Fetch, scale: float) -> Tensor:
        """`fetch` gives [heads, tokens, size] each."""
        outputs = []
        for (tree, trie, nodes), queries in zip(self.tries, query.split([len(own[2]) for own in self.tries])):
            group = len(queries[0]) // len((held := fetch(tree, trie.addresses))[0])
            keys, values = (x.repeat_interleave(group, dim=0)[None] for x in held)
            # Nodes that hide none before them need no mask, so training keeps none for its backward pass.
            chain = next((n for n in nodes if trie.hidden[n]), len(nodes))
            chain = 0 if tree.start or nodes.start or self.softcap else chain
            firsts = sorted({0, *range(chain, len(nodes), QUERIES_AT_A_TIME)})
            for first, end in zip(firsts, [*firsts[1:], len(nodes)]):
                own, mask = nodes[first:end], None
                if end > chain:
                    visible = torch.from_numpy(trie.visible(own, own.stop)).to(query.device)
                    mask = F.pad(torch.where(visible, 0.0, -torch.inf), (tree.start, 0)).to(query.dtype)
                key, value = (x[:, :, : tree.start + own.stop] for x in (keys, values))
                output = sdpa(queries[first:end].transpose(0, 1)[None], key, value, mask, scale, self.softcap)
                outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)
