"""One turn of the loop that users write today: one ordinary PEFT LoRA model, trained or run on its own.

It is written as a careful user would: batches of similar length, logits only where they are needed, no
dropout in the backbone, and a fused optimiser.
"""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

from accelerate import Accelerator
from benchmarks import manifest_of
from lora_ens.data import Example
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder, Prompt, Template
from lora_ens.settings import TrainSettings

CACHE = "cache" if "cache" in signature(GPT2LMHeadModel.forward).parameters else "past_key_values"


def encoder_of(folder: Path) -> Encoder:
    manifest = manifest_of(folder)
    name, adapter = manifest["backbone"], PeftConfig.from_pretrained(folder / min(manifest["members"]))
    tokenizer, positions = (
        AutoTokenizer.from_pretrained(name),
        AutoConfig.from_pretrained(name).max_position_embeddings,
    )
    return Encoder(
        tokenizer,
        positions,
        Template(**manifest["template"]),
        tuple(adapter.alora_invocation_tokens or ()) or None,
    )


class PeftMember:
    """The first member of the ensemble in `folder`."""

    shared_seconds = 0.0  # spent on work that would serve the other members too

    def __init__(self, folder: Path) -> None:
        self.accelerator, manifest = Accelerator(), manifest_of(folder)
        self.names = list(manifest["members"])
        backbone = AutoModelForCausalLM.from_pretrained(manifest["backbone"], dtype=torch.float32)
        model: Any = PeftModel.from_pretrained(backbone, folder / self.names[0], self.names[0], True)
        self.model = model.eval().to(self.accelerator.device)
        self.encoder = encoder_of(folder)

    def fit(self, examples: Sequence[Example], settings: TrainSettings) -> None:
        prompts = self.encoder.prompts(examples)
        answers = self.encoder.answers([example.answers[0] for example in examples])
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=settings.learning_rate, fused=True)
        batches = _by_length([len(p.adapted + a) for p, a in zip(prompts, answers)], settings.batch_size)
        for _ in range(settings.epochs):
            for number in torch.randperm(len(batches)):
                batch = batches[number]
                loss = -self.logprobs([prompts[n] for n in batch], [answers[n] for n in batch]).mean()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()

    @torch.inference_mode()
    def answer(self, examples: Sequence[Example], batch_size: int, max_new_tokens: int) -> list[Tokens]:
        """Generate, then score. In the loop the answer scored is the vote's; its own costs the same."""
        prompts, end = self.encoder.prompts(examples), self.encoder.end
        answers: list[Tokens] = [()] * len(prompts)
        for batch in _by_length([len(prompt.adapted) for prompt in prompts], batch_size):
            own, options = [prompts[n] for n in batch], self.options(batch)
            inputs = self.inputs(own, [()] * len(own))
            with self.accelerator.autocast():
                output = self.model.generate(
                    **inputs, **options, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=end
                )
            for index, row in zip(batch, output[:, inputs["input_ids"].shape[1] :].tolist()):
                answers[index] = tuple(row[: row.index(end) + 1] if end in row else row)
            del inputs
            self.logprobs(own, [answers[n] for n in batch], **options).tolist()
        return answers

    def logprobs(self, prompts: Sequence[Prompt], answers: Sequence[Tokens], **options: Any) -> torch.Tensor:
        """Of every answer token in the batch, flat."""
        inputs = self.inputs(prompts, [answer[:-1] for answer in answers])
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        cached = inputs[CACHE].get_seq_length() if CACHE in inputs else 0
        inputs |= {name: inputs[name][:, cached:] for name in ("input_ids", "position_ids")}
        targets, real = self.left_padded(answers).values()
        with self.accelerator.autocast():
            logits = self.model(**inputs, **options, logits_to_keep=targets.shape[1], use_cache=False).logits
        return -F.cross_entropy(logits[real.bool()].float(), targets[real.bool()], reduction="none")

    def inputs(self, prompts: Sequence[Prompt], tails: Sequence[Tokens]) -> dict[str, Any]:
        return self.left_padded([prompt.adapted + tail for prompt, tail in zip(prompts, tails)])

    def options(self, batch: Sequence[int]) -> dict[str, Any]:
        """Further arguments of the model, for the examples with these indices."""
        return {}

    def left_padded(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        width, device = max(map(len, rows)), self.accelerator.device
        ids = [[self.encoder.end] * (width - len(row)) + list(row) for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        return {
            "input_ids": torch.tensor(ids, device=device),
            "attention_mask": torch.tensor(mask, device=device),
        }


def _by_length(lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
