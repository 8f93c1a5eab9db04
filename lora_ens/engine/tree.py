"""The tokens of a batch as tries, so that no prefix goes through the backbone twice.

A member's tokens form a trie. Questions on one context, samples of one prompt, and an answer that
is written and later scored all share their common start, with no case of their own in the engine.

Where members share their lower blocks, the trunk, one more trie holds all of their paths for those.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lora_ens.data.tokenization import Tokens

ROOT = -1


class Trie:
    """One member's tokens. A node is a token, known by its number."""

    def __init__(self, trunk: "Trie | None" = None) -> None:
        self.trunk, self.trunk_nodes = trunk, list[int]()
        self.tokens: list[int] = []
        # Bit n is set where the node does not attend to the earlier node n. A chain shares one number.
        self.hidden: list[int] = []
        self.wanted: list[bool] = []  # whether the node's final hidden state is needed
        self.states: dict[int, Tensor] = {}  # those states, once computed
        self.cached = 0  # nodes below this number have been through the backbone
        self.addresses: list[int] = []  # where their keys and values are
        self.page: dict[int, Tensor] = {}  # by layer: [keys and values, tokens of its pass, heads, size]
        self._children: dict[tuple[int, int], int] = {}

    @property
    def pending(self) -> range:
        return range(self.cached, len(self.tokens))

    def depth(self, node: int) -> int:
        return node - self.hidden[node].bit_count()

    def ancestors(self, node: int) -> int:
        """Bit n is set where the node attends to node n."""
        return (2 << node) - 1 - self.hidden[node]

    def visible(self, nodes: range, slots: int) -> NDArray[np.bool_]:
        """[nodes, slots]: which nodes each attends to."""
        return _unpacked(map(self.ancestors, nodes), slots)

    def child(self, parent: int, token: int, *, wanted: bool) -> int:
        node = self._children.get((parent, token))
        # A node that was read only for its keys and values has no final state, so it is read again.
        if node is None or (wanted and node < self.cached and not self.wanted[node]):
            node = self._children[parent, token] = len(self.tokens)
            self.tokens.append(token)
            hidden = 0 if parent == ROOT else self.hidden[parent]
            self.hidden.append(hidden if node == parent + 1 else hidden | (1 << node) - (1 << parent + 1))
            self.wanted.append(False)
            if self.trunk:
                below = ROOT if parent == ROOT else self.trunk_nodes[parent]
                self.trunk_nodes.append(self.trunk.child(below, token, wanted=True))
        self.wanted[node] |= wanted
        return node

    def cut(self, size: int) -> None:
        """Forget all but the first `size` nodes. All must have been read."""
        for node in range(size, len(self.tokens)):
            self.states.pop(node, None)
        self._children = {edge: node for edge, node in self._children.items() if node < size}
        for own in (self.tokens, self.hidden, self.wanted, self.addresses, self.trunk_nodes):
            del own[size:]
        self.cached = size

    def add(self, tokens: Sequence[int], wanted: int) -> list[int]:
        """Add a path from the root; return its last `wanted` nodes, whose states will be kept."""
        node, nodes = ROOT, []
        for left, token in zip(range(len(tokens), 0, -1), tokens):
            node = self.child(node, token, wanted=left <= wanted)
            nodes.append(node)
        return nodes[len(nodes) - wanted :]

    def add_answer(self, prompt: Tokens, answer: Tokens) -> list[int]:
        """The nodes whose states predict each token of `answer`. Its last token is never read."""
        return self.add(prompt + answer[:-1], len(answer))


class Tree:
    """The tries of several members after one frozen context, with their keys and values."""

    def __init__(
        self,
        members: Sequence[int],
        context: "Tree | None" = None,
        is_context: bool = False,
        with_trunk: bool = False,
    ) -> None:
        self.trunk = Trunk([0], context) if with_trunk else None
        below = self.trunk.tries[0] if self.trunk else None
        self.tries: dict[int, Trie] = {member: Trie(below) for member in members}
        self.context, self.is_context = context, is_context
        self.start = len(context.tries[0].tokens) if context else 0
        # A tree that is read more than once has slots in the KV cache. A context keeps its own keys and
        # values, in `cache` on a CPU and its trie's `page` on an accelerator. Others keep none.
        self.context_slots: list[int] = []  # on an accelerator, where its context's keys and values are
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: [heads, tokens + 1, size]; see `sparse`
        self.kv_cache: dict[int, Tensor] | None = None  # by layer

    @property
    def width(self) -> int:
        """The most pending nodes in a trie."""
        return max(len(trie.pending) for trie in self.tries.values())

    @property
    def pending(self) -> int:
        return sum(len(trie.pending) for trie in self.tries.values())

    @property
    def held(self) -> int:
        """Tokens in its cache and its context's."""
        return self.start + sum(len(trie.tokens) for trie in self.tries.values())

    def parts(self, most: int) -> Iterator["Tree"]:
        """Views that divide the tries evenly, with about `most` pending nodes or fewer in each."""
        for members in np.array_split(list(self.tries), min(len(self.tries), -(-self.pending // most)) or 1):
            part = copy(self)
            part.tries = {member: self.tries[member] for member in members.tolist()}
            yield part

    def visibility(self) -> NDArray[np.bool_]:
        """[tries, pending, nodes]: which nodes each pending one attends to. Padding sees node 0."""
        tries = self.tries.values()
        width = self.width
        slots = max(len(trie.tokens) for trie in tries)
        rows = ([*map(trie.ancestors, trie.pending), *[1] * (width - len(trie.pending))] for trie in tries)
        return _unpacked(chain.from_iterable(rows), slots).reshape(-1, width, slots)


class Trunk(Tree):
    """Its states are those that leave the shared blocks."""


def trunks_of(trees: Iterable[Tree]) -> list[Tree]:
    return [tree.trunk for tree in trees if tree.trunk]


def _unpacked(rows: Iterable[int], slots: int) -> NDArray[np.bool_]:
    size = -(-slots // 8)
    packed = np.frombuffer(b"".join(bits.to_bytes(size, "little") for bits in rows), np.uint8)
    return np.unpackbits(packed.reshape(-1, size), axis=1, count=slots, bitorder="little").view(bool)
