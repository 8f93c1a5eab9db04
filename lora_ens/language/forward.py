"""The one forward path, which training, sampling and scoring all take."""

from collections.abc import Iterable, Sequence

import torch

from lora_ens.language.backbone import Backbone
from lora_ens.language.batching import pack
from lora_ens.language.pages import Pages
from lora_ens.language.route import Dropout, Owners, Route
from lora_ens.language.shared import Shared
from lora_ens.language.slots import Slots
from lora_ens.language.stack import Stack
from lora_ens.language.tree import Lane, Tokens, Tree

# Enough for full-speed products, while activations stay small beside the cache.
CPU_PASS_TOKENS = 1024
ACCELERATOR_PASS_TOKENS = 16384


def read(
    backbone: Backbone,
    stack: Stack | None,
    trees: Sequence[Tree],
    dropout: Dropout | None = None,
    recompute: bool = False,
) -> None:
    """Pass all unread nodes through the backbone together. With no stack, no adapter acts."""
    trees = [tree for tree in trees if tree.unread]
    if not trees:
        return
    rows = [(member, tree.start, lane) for tree in trees for member, lane in tree.lanes.items()]
    tokens: list[int] = []
    positions: list[int] = []
    starts: dict[Lane, int] = {}
    wanted: list[tuple[int, Lane, int]] = []
    members = len(stack.members) if stack else 1
    counts, wanted_counts = [0] * members, [0] * members
    for member, start, lane in sorted(rows, key=lambda row: row[0]):
        starts[lane] = len(tokens)
        kept = [
            (index, lane, node) for index, node in enumerate(lane.unread, len(tokens)) if lane.wanted[node]
        ]
        wanted += kept
        wanted_counts[member] += len(kept)
        counts[member] += len(lane.unread)
        tokens += lane.tokens[lane.read :]
        positions += [start + lane.depth(node) for node in lane.unread]
    layout = Pages(trees, starts, backbone.device) if backbone.paged else Slots(trees, starts)
    shared = Shared.of(trees, starts, stack.first_block, backbone.device) if stack else None
    for lane in starts:
        lane.read = len(lane.tokens)

    def tensor(values: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.long, device=backbone.device)

    route = Route(
        factors=stack.factors if stack else {},
        owners=Owners(counts, backbone.device),
        wanted=tensor(index for index, _, _ in wanted),
        wanted_owners=Owners(wanted_counts, backbone.device),
        dropout=dropout or {},
        recompute=recompute,
        shared=shared,
    )
    states = backbone.states(tensor(tokens), tensor(positions), layout, route)
    for (_, lane, node), state in zip(wanted, states.unbind()):
        lane.states[node] = state


def pass_tokens(backbone: Backbone) -> int:
    return CPU_PASS_TOKENS if backbone.device.type == "cpu" else ACCELERATOR_PASS_TOKENS


@torch.no_grad()
def read_in_passes(backbone: Backbone, stack: Stack | None, trees: Iterable[Tree], most: int) -> None:
    parts = (part for tree in trees for part in tree.parts(most))
    for together in pack(parts, lambda part: part.unread, most):
        read(backbone, stack, together)


class Contexts:
    """The keys and values of frozen contexts. They need no gradient and serve every member."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._trees: dict[Tokens, Tree] = {}

    def hold(self, contexts: Iterable[Tokens]) -> None:
        """Keep just these contexts, reading those that are new."""
        needed = dict.fromkeys(context for context in contexts if context)
        self._trees = {context: tree for context, tree in self._trees.items() if context in needed}
        new = {context: Tree([0], is_context=True) for context in needed if context not in self._trees}
        for context, tree in new.items():
            tree.lanes[0].add(context, wanted=0)
        read_in_passes(self.backbone, None, new.values(), pass_tokens(self.backbone))
        self._trees |= new

    def __getitem__(self, context: Tokens) -> Tree | None:
        return self._trees[context] if context else None
