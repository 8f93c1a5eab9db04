"""Texts as vectors: the mean of the backbone's final states, with or without a modality adapter."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lora_ens.data.progress import progress
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import MAX_CHARACTERS_PER_POSITION
from lora_ens.engine.backbone import Backbone, shared_backbone
from lora_ens.engine.batching import pack
from lora_ens.engine.forward import forward
from lora_ens.engine.stack import Stack
from lora_ens.engine.tree import Tree
from lora_ens.errors import LoraEnsError

MAX_TEXT_TOKENS = 8192
PIECE_TOKENS = 512  # a longer text is read in pieces
CACHED_TEXTS = 50_000  # 3 KB each for GPT-2


class Embedder:
    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._frozen: dict[Tokens, np.ndarray] = {}

    def tokens(self, text: str, row: int) -> Tokens:
        tokens = self.backbone.tokenizer.encode(
            text[: MAX_TEXT_TOKENS * MAX_CHARACTERS_PER_POSITION],
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        )
        if len(tokens) > MAX_TEXT_TOKENS:
            raise LoraEnsError(f"The text in row {row + 1} has over {MAX_TEXT_TOKENS:,} tokens. Shorten it.")
        return tuple(tokens)

    def pooled(self, texts: Sequence[Tokens], stack: Stack | None) -> Tensor:
        """One pass -> [texts, hidden]."""
        size, start = min(PIECE_TOKENS, self.backbone.positions - 1), self.backbone.tokenizer.eos_token_id
        trees, places = [], []
        for text in texts:
            for piece in (text[n : n + size] for n in range(0, len(text), size)):
                trees.append(Tree([0]))
                trie = trees[-1].tries[0]
                # A first position's state is unlike all others, so an end marker takes that place.
                places += [(trie, node) for node in trie.add((start, *piece), wanted=len(piece))]
        forward(self.backbone, stack, trees)
        states = torch.stack([trie.states[node] for trie, node in places])
        return torch.stack([own.mean(dim=0) for own in states.split([len(text) for text in texts])])

    @torch.no_grad()
    def vectors(self, texts: Sequence[Tokens], stack: Stack | None = None) -> np.ndarray:
        """[texts, hidden]. The bare backbone's are cached, for other folds and other fits."""
        known = self._frozen if stack is None else {}
        new = [text for text in dict.fromkeys(texts) if text not in known]
        with progress("Reading texts", len(new)) as advance:
            for part in pack(new, len, self.backbone.attention.pass_tokens):
                known.update(zip(part, self.pooled(part, stack).cpu().numpy()))
                advance(len(part))
        vectors = np.array([known[text] for text in texts])
        if len(known) > CACHED_TEXTS:
            known.clear()
        return vectors


@lru_cache(2)
def embedder_for(backbone: str) -> Embedder:
    """Every text modality, fold and fit on one backbone shares it."""
    return Embedder(shared_backbone(backbone))
