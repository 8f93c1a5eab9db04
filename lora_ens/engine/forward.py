"""The one forward pass, which training, prefill, decoding and scoring all take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from lora_ens.data.tokenization import Tokens
from lora_ens.engine.batching import pack
from lora_ens.engine.forward_context import Dropout, ForwardContext, Segments
from lora_ens.engine.tree import Tree, Trie, Trunk

if TYPE_CHECKING:
    from lora_ens.engine.backbone import Backbone
    from lora_ens.engine.stack import Stack


def forward(
    backbone: Backbone,
    stack: Stack | None,
    trees: Sequence[Tree],
    dropout: Dropout | None = None,
    recompute: bool = False,
    depth: int | None = None,
) -> None:
    """Pass all pending nodes through the backbone together. With no stack, no adapter acts.

    Where the stack has shared blocks, the trees' trunks pass those first, in a call of their own.
    """
    trees = [tree for tree in trees if tree.pending]
    if not trees:
        return
    rows = [(member, tree.start, trie) for tree in trees for member, trie in tree.tries.items()]
    tokens: list[int] = []
    positions: list[int] = []
    starts: dict[Trie, int] = {}
    wanted: list[tuple[int, Trie, int]] = []
    shared, is_trunk = stack.shared if stack else 0, isinstance(trees[0], Trunk)
    members = len(stack.members) if stack and not is_trunk else 1
    counts, wanted_counts = [0] * members, [0] * members
    for member, start, trie in sorted(rows, key=lambda row: row[0]):
        starts[trie] = len(tokens)
        kept = [
            (index, trie, node) for index, node in enumerate(trie.pending, len(tokens)) if trie.wanted[node]
        ]
        wanted += kept
        wanted_counts[member] += len(kept)
        counts[member] += len(trie.pending)
        tokens += trie.tokens[trie.cached :]
        positions += [start + trie.depth(node) for node in trie.pending]
    layout = backbone.attention.layout(trees, starts)
    below = [own.trunk.states[n] for own in starts if own.trunk for n in own.trunk_nodes[own.cached :]]
    for trie in starts:
        trie.cached = len(trie.tokens)

    def tensor(values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.long, device=backbone.device)

    current = ForwardContext(
        factors=stack.factors if stack else {},
        segments=Segments(counts, backbone.device),
        wanted=tensor(index for index, _, _ in wanted),
        wanted_segments=Segments(wanted_counts, backbone.device),
        dropout=dropout or {},
        recompute=recompute,
        blocks=range(shared) if is_trunk else range(shared, depth or backbone.depth),
        entering=torch.stack(below) if below else None,
    )
    states = backbone.states(tensor(tokens), tensor(positions), layout, current)
    for (_, trie, node), state in zip(wanted, (current.leaving[0] if is_trunk else states).unbind()):
        trie.states[node] = state


@torch.no_grad()
def forward_in_chunks(backbone: Backbone, stack: Stack | None, trees: Iterable[Tree], most: int) -> None:
    parts = (part for tree in trees for part in tree.parts(most))
    for together in pack(parts, lambda part: part.pending, most):
        forward(backbone, stack, together)


class PrefixCache:
    """The keys and values of frozen contexts. They need no gradient and serve every member."""

    def __init__(self, backbone: Backbone, lender: PrefixCache | None = None) -> None:
        """What the `lender` holds is not read again."""
        self.backbone, self.lender = backbone, lender
        self._trees: dict[Tokens, Tree] = {}

    def hold(self, contexts: Iterable[Tokens]) -> None:
        """Keep just these contexts, with a prefill of those that are new."""
        needed = dict.fromkeys(context for context in contexts if context)
        held = self._trees | (self.lender._trees if self.lender else {})
        self._trees = {context: tree for context, tree in held.items() if context in needed}
        del held
        new = {context: Tree([0], is_context=True) for context in needed if context not in self._trees}
        for context, tree in new.items():
            tree.tries[0].add(context, wanted=0)
        forward_in_chunks(self.backbone, None, new.values(), self.backbone.attention.pass_tokens)
        self._trees |= new

    def __getitem__(self, context: Tokens) -> Tree | None:
        return self._trees[context] if context else None
