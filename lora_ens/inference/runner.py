"""Forward passes over batches of prompts, within a bound on the KV cache."""

import math
from collections.abc import Collection, Iterator, Sequence
from copy import copy

from lora_ens.data.tokenization.template import Prompt
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.batching import Bundle, bundles, pack
from lora_ens.engine.forward import PrefixCache, forward_in_chunks
from lora_ens.engine.stack import Stack
from lora_ens.engine.tree import Tree, trunks_of

MIN_BATCH_TOKENS = 1024
# Past so many members, their adapters take the cache's room: batches shrink, down to this share.
MANY_MEMBERS, LEAST_SHARE = 16, 0.4
PASS_SHARE = 0.5  # of a batch's tokens: the most in one pass, as its activations take memory too

Trees = dict[int, Tree]  # by the index of a prompt


class Runner:
    def __init__(self, backbone: Backbone, stack: Stack, members: int, batch_tokens: int | None) -> None:
        self.backbone, self.stack, self.members = backbone, stack, range(members)
        self.batch_tokens = batch_tokens
        self.limit = batch_tokens or backbone.attention.batch_tokens
        share = min(1, max(LEAST_SHARE, MANY_MEMBERS / len(stack.members)))
        self.aim = self.highest_aim = batch_tokens or int(share * self.limit)  # tokens to plan a batch for
        self.contexts = PrefixCache(backbone)
        # Bounds count tokens that have keys and values in every block. These hold them in only some.
        self.trunk_cache, self.cache = (
            backbone.attention.cache(
                (own, *backbone.cache_shape), self.limit * stack.depth // (len(own) or 1), backbone.dtype
            )
            for own in (range(stack.shared), range(stack.shared, stack.depth))
        )

    def with_first(self, members: int) -> "Runner":
        """A runner for the first members, to take turns with this one. This one borrows its contexts."""
        first = copy(self)
        first.members, first.contexts = self.members[:members], PrefixCache(self.backbone)
        self.contexts.lender = first.contexts
        return first

    def aim_for(self, answer_tokens: float) -> None:
        """Plan batches for answers that take so many tokens with their prompts."""
        wish = max(MIN_BATCH_TOKENS, int(self.backbone.attention.batch_answers * answer_tokens))
        self.aim = self.batch_tokens or min(self.highest_aim, wish)

    def batches(self, prompts: Sequence[Prompt], answer_tokens: Sequence[int]) -> Iterator[list[Bundle]]:
        """Members may write different answers, so those are planned as if the trunk saved nothing."""
        limit, copies = self.aim, self.stack.copies(len(self.members))
        rooms = [math.ceil(own * len(self.members) / copies) for own in answer_tokens]
        planned = bundles(prompts, rooms, int(limit / copies))
        return pack(planned, lambda bundle: len(bundle.frozen) + int(copies * bundle.trie_tokens), limit)

    def trees(self, batch: Sequence[Bundle]) -> Iterator[Trees]:
        """Empty trees for all members or, where their caches would pass the bound, for a group at a time."""
        self.contexts.hold(bundle.frozen for bundle in batch)
        room = self.limit / sum(bundle.trie_tokens for bundle in batch)
        size = max(1, sum(self.stack.copies(member + 1) <= room for member in self.members))
        for start in range(0, len(self.members), size):
            trees: Trees = {}
            for bundle in batch:
                members, context = self.members[start : start + size], self.contexts[bundle.frozen]
                tree = Tree(members, context, with_trunk=bool(self.stack.shared))
                trees |= dict.fromkeys(bundle.indices, tree)
            yield trees

    def fits(self, trees: Collection[Tree]) -> bool:
        shared, depth = self.stack.shared, self.stack.depth
        own, below = (sum(tree.held for tree in part) for part in (trees, trunks_of(trees)))
        return (depth - shared) * own + shared * below <= depth * self.limit

    def forward(self, trees: Collection[Tree]) -> None:
        most = min(self.backbone.attention.pass_tokens, math.ceil(PASS_SHARE * self.aim))
        for cache, own in ((self.trunk_cache, trunks_of(trees)), (self.cache, trees)):
            cache.place(own)
            forward_in_chunks(self.backbone, self.stack, own, most)
