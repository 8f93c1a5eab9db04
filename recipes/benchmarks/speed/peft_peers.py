"""The other ways to run several adapters with PEFT."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from benchmarks.speed.peft_loop import CACHE, PeftMember
from lora_ens.data import Example
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt


class Merged(PeftMember):
    """A plain model with the adapter folded in. An ensemble needs one such model for each member."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model = self.model.merge_and_unload()


class MixedBatches(PeftMember):
    """Every member in one batch. PEFT cannot train this way."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        for name in self.names[1:]:
            self.model.load_adapter(folder / name, name)
        self.model.eval().to(self.accelerator.device)

    def answer(self, examples: Sequence[Example], batch_size: int, max_new_tokens: int) -> list[Tokens]:
        """Each example's answers follow each other, in the members' order."""
        rows = [example for example in examples for _ in self.names]
        return super().answer(rows, max(batch_size, len(self.names)), max_new_tokens)

    def options(self, batch: Sequence[int]) -> dict[str, Any]:
        return {"adapter_names": [self.names[index % len(self.names)] for index in batch]}


class CopiedCache(PeftMember):
    """Activated LoRA. The bare backbone reads each context once, and each batch starts from a copy."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.contexts: dict[Tokens, Tensor] = {}  # [layers, keys and values, heads, tokens, size]

    def inputs(self, prompts: Sequence[Prompt], tails: Sequence[Tokens]) -> dict[str, Any]:
        before, own = self.left_padded([prompt.frozen for prompt in prompts]), super().inputs(prompts, tails)
        width, contexts = before["input_ids"].shape[1], [self._read(prompt.frozen) for prompt in prompts]
        cache = DynamicCache()
        for layer, parts in enumerate(zip(*contexts)):
            padded = torch.stack([F.pad(part, (0, 0, width - part.shape[2], 0)) for part in parts], dim=1)
            cache.update(padded[0], padded[1], layer)
        return {name: torch.cat([before[name], own[name]], dim=1) for name in own} | {CACHE: cache}

    @torch.no_grad()
    def _read(self, context: Tokens) -> Tensor:
        if context not in self.contexts:
            began = time.perf_counter()
            with self.model.disable_adapter(), self.accelerator.autocast():
                body = self.model.get_base_model().base_model
                layers = body(**self.left_padded([context]), use_cache=True)[CACHE].layers
            self.contexts[context] = torch.stack([torch.cat([own.keys, own.values]) for own in layers])
            self.shared_seconds += time.perf_counter() - began
        return self.contexts[context]
