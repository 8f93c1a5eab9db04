"""A frozen model that reads text, such as BERT or GPT-2, run in two parts."""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.windowing import Text, Windowing
from lora_ens.engine import distributed
from lora_ens.engine.distributed import Device
from lora_ens.engine.forward_context import Factors, ForwardContext, Segments
from lora_ens.engine.frozen import FrozenModel, full_name
from lora_ens.engine.loading import pretrained
from lora_ens.engine.loading.parity import TOLERANCE
from lora_ens.engine.matmul import uses_onednn
from lora_ens.engine.preemption import pause
from lora_ens.errors import LoraEnsError, first_line

PASS_TOKENS = {"cpu": 2048, "other": 32_768}


@dataclass
class _Part:
    """The blocks to run. The first of them is given `states`; without them, those below it run."""

    first_block: int
    states: Tensor | None = None
    watched: Sequence[int] = ()
    kept: dict[int, Tensor] = field(default_factory=dict)  # the inputs of `watched` blocks


_PART: ContextVar[_Part] = ContextVar("part")


class Padded:
    """The windows of some texts, as one batch."""

    def __init__(self, texts: Sequence[Text], device: torch.device) -> None:
        windows: list[Tokens] = [window for text in texts for window in text]
        width = max(map(len, windows))
        self.tokens = torch.tensor([own + (0,) * (width - len(own)) for own in windows], device=device)
        self.mask = (torch.arange(width) < torch.tensor(list(map(len, windows)))[:, None]).to(device)
        self.owners = torch.tensor([n for n, text in enumerate(texts) for _ in text], device=device)
        self.texts = len(texts)


class Encoder(FrozenModel):
    def __init__(self, name: str, revision: str | None, device: torch.device) -> None:
        self.name, self.revision, self.device = name, revision, device
        tokenizer, self.model, self.fingerprint = pretrained.load_encoder(name, revision)
        self.windowing = Windowing(tokenizer, self.model.config.max_position_embeddings)
        self.pass_tokens = PASS_TOKENS["cpu" if device.type == "cpu" else "other"]
        try:
            with torch.no_grad():
                self._adopt(self.model.requires_grad_(False).eval())
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, StopIteration) as error:
            raise LoraEnsError(f"Cannot run the backbone {name!r}: {first_line(error)}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights suit only this machine, so a copy in another process loads its own."""
        return shared_encoder, (self.name, self.revision, self.device.type)

    def _adopt(self, model: Any) -> None:
        """Swap our layers in, and check that both parts together give what Transformers gave."""
        name, blocks = next(
            (name, own)
            for name, own in model.named_modules()
            if isinstance(own, nn.ModuleList) and len(own) == model.config.num_hidden_layers
        )
        uses_onednn(self.device)  # bounds oneDNN's caches, which the model's own GELU would set up unbounded
        texts, outputs = self.windowing([["One."], ["A longer text, so that one is padded."]]), []
        sample = Padded(texts, torch.device("cpu"))
        with blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
            expected = model(input_ids=sample.tokens, attention_mask=sample.mask.long())[0][sample.mask]
        self.width: int = expected.shape[-1]
        self._take_weights(model, name, "fp32", torch.float32)
        for number, block in enumerate(blocks):
            block.forward = partial(_run_block, number, isinstance(outputs[0], tuple), block.forward)
        sample, top = Padded(texts, self.device), self.depth - 1
        ours = self._upper(sample, self.lower(sample, [top], {})[0], top, {}, [1])[0, sample.mask].cpu()
        if not (gap := (ours - expected).abs().max()) <= TOLERANCE * expected.std():
            raise LoraEnsError(f"its states differ from Transformers' by {gap:.2g}.")

    @torch.no_grad()
    def lower(self, batch: Padded, blocks: Sequence[int], factors: dict[str, Factors]) -> list[Tensor]:
        """The input of each of those blocks under one member's factors: [tokens, width], unpadded."""
        self._run(batch, part := _Part(max(blocks), watched=blocks), factors, [1])
        return [part.kept[block][batch.mask] for block in blocks]

    def vectors(
        self, batch: Padded, lower: Tensor, first_block: int, factors: dict[str, Factors], present: list[int]
    ) -> Tensor:
        """Each text's mean state, at length 1, under each member that is present: [present, texts, width]."""
        states, counted = self._upper(batch, lower, first_block, factors, present), batch.mask.float()
        counted[:, : self.windowing.uncounted] = 0
        by_window = (counted[:, None] @ states).squeeze(2)
        sums = by_window.new_zeros(len(states), batch.texts, self.width).index_add(1, batch.owners, by_window)
        return nn.functional.normalize(sums, dim=-1)

    def _upper(
        self, batch: Padded, lower: Tensor, first_block: int, factors: dict[str, Factors], present: list[int]
    ) -> Tensor:
        copies, states = sum(present), lower.new_zeros(*batch.mask.shape, lower.shape[1])
        states[batch.mask] = lower
        part = _Part(first_block, states.repeat(copies, 1, 1))
        return self._run(batch, part, factors, present).unflatten(0, (copies, -1))

    def _run(self, batch: Padded, part: _Part, factors: dict[str, Factors], present: list[int]) -> Tensor:
        """A copy of the batch for each member that is present."""
        tokens, mask = (own.repeat(sum(present), 1) for own in (batch.tokens, batch.mask))
        segments = Segments([own * batch.mask.numel() for own in present], self.device)
        current = ForwardContext(factors, segments, batch.owners, segments, {}, False, range(self.depth))
        token = _PART.set(part)
        try:
            with current.active():
                return self.model(input_ids=tokens, attention_mask=mask.long())[0]
        finally:
            _PART.reset(token)


def _run_block(
    number: int, in_tuple: bool, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    part = _PART.get()
    if number in part.watched:
        part.kept[number] = hidden
    if number == part.first_block and part.states is not None:
        hidden = part.states
    if (number >= part.first_block) == (part.states is None):
        return (hidden,) if in_tuple else hidden
    pause()
    return forward(hidden, *args, **kwargs)


_loaded: WeakValueDictionary[tuple[Any, ...], Encoder] = WeakValueDictionary()


def shared_encoder(
    name: str | os.PathLike[str], revision: str | None = None, device: Device = None
) -> Encoder:
    """The encoder that is already loaded so, if there is one."""
    key = full_name(name), revision, distributed.device_for(device)
    return _loaded.get(key) or _loaded.setdefault(key, Encoder(*key))
