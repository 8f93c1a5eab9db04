"""The tokens that members have read, held so that nothing is read twice.

A member's tokens form a prefix tree. Questions on one context, samples of one prompt, and an answer that
is written and later scored all share their common start, with no case of their own in the engine.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Tokens = tuple[int, ...]

ROOT = -1


class Lane:
    """One member's prefix tree. A node is a token; its number is also its slot in the cache."""

    def __init__(self, numbering: dict[tuple[int, int], int] | None = None) -> None:
        self.tokens: list[int] = []
        self.paths: list[int] = []  # alike for nodes with the same tokens before them, in lanes of one tree
        self._numbering = {} if numbering is None else numbering
        self.ancestors: list[int] = []  # bit n is set where the node attends to node n
        self.wanted: list[bool] = []  # whether the node's final hidden state is needed
        self.states: dict[int, Tensor] = {}  # those states, once computed
        self.read = 0  # nodes below this number have been through the backbone
        self.addresses: list[int] = []  # where their keys and values are, if in pages
        self._children: dict[tuple[int, int], int] = {}

    @property
    def unread(self) -> range:
        return range(self.read, len(self.tokens))

    def depth(self, node: int) -> int:
        return self.ancestors[node].bit_count() - 1

    def child(self, parent: int, token: int, *, wanted: bool) -> int:
        node = self._children.get((parent, token))
        # A node that was read only for its keys and values has no final state, so it is read again.
        if node is None or (wanted and node < self.read and not self.wanted[node]):
            node = self._children[parent, token] = len(self.tokens)
            self.tokens.append(token)
            path = ROOT if parent == ROOT else self.paths[parent], token
            self.paths.append(self._numbering.setdefault(path, len(self._numbering)))
            self.ancestors.append((0 if parent == ROOT else self.ancestors[parent]) | 1 << node)
            self.wanted.append(False)
        self.wanted[node] |= wanted
        return node

    def cut(self, size: int) -> None:
        """Forget all but the first `size` nodes. All must have been read."""
        for node in range(size, len(self.tokens)):
            self.states.pop(node, None)
        self._children = {edge: node for edge, node in self._children.items() if node < size}
        for own in (self.tokens, self.paths, self.ancestors, self.wanted, self.addresses):
            del own[size:]
        self.read = size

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
    """The lanes of several members after one frozen context, with their keys and values."""

    def __init__(self, members: Sequence[int], context: "Tree | None" = None) -> None:
        numbering: dict[tuple[int, int], int] = {}
        self.lanes = {member: Lane(numbering) for member in members}
        self.context = context
        self.start = len(context.lanes[0].tokens) if context else 0
        # A tree keeps its keys and values in one of these two, as `blocks` or `pages` would have it.
        self.pages: dict[int, dict[int, Tensor]] = {}  # by number
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: [heads, lanes, slots, head size]
        self.slots = 0  # as given by an Arena; a tree that is read only once needs none

    @property
    def width(self) -> int:
        """The most unread nodes in a lane."""
        return max(len(lane.unread) for lane in self.lanes.values())

    @property
    def slots_needed(self) -> int:
        return max(lane.read for lane in self.lanes.values()) + self.width

    @property
    def unread(self) -> int:
        return sum(len(lane.unread) for lane in self.lanes.values())

    @property
    def held(self) -> int:
        """Tokens in its cache and its context's. Every lane takes the room of the longest."""
        return self.start + len(self.lanes) * self.slots_needed

    def visibility(self) -> NDArray[np.bool_]:
        """[lanes, unread, slots]: which slots each unread node attends to. Padding sees slot 0."""
        lanes = self.lanes.values()
        width = self.width
        slots = max(len(lane.tokens) for lane in lanes)
        size = -(-slots // 8)
        rows = (lane.ancestors[lane.read :] + [1] * (width - len(lane.unread)) for lane in lanes)
        packed = np.frombuffer(
            b"".join(bits.to_bytes(size, "little") for row in rows for bits in row), np.uint8
        )
        return np.unpackbits(packed.reshape(-1, width, size), axis=2, count=slots, bitorder="little").view(
            bool
        )
