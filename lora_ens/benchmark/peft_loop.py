"""One turn of the loop that users write today: one ordinary PEFT LoRA model, trained or run on its own.

It is written as a careful user would: batches of similar length, logits only where they are needed, no
dropout in the backbone, and a fused optimiser.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lora_ens.config import AdapterSettings, TrainSettings
from lora_ens.examples import Example
from lora_ens.language.template import Encoder, Template
from lora_ens.language.tree import Tokens


class PeftMember:
    def __init__(self, backbone: str, adapter: Path | None = None) -> None:
        self.accelerator = Accelerator()
        model = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
        if adapter:
            model = PeftModel.from_pretrained(model, adapter)
        else:
            shape = AdapterSettings()
            config = LoraConfig(
                r=shape.rank, lora_alpha=shape.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
            )
            config.fan_in_fan_out = model.config.model_type == "gpt2"
            model = get_peft_model(model, config)
        self.model = model.eval().to(self.accelerator.device)
        positions = model.config.max_position_embeddings
        self.encoder = Encoder(AutoTokenizer.from_pretrained(backbone), positions, Template(), None)

    def fit(self, examples: Sequence[Example], settings: TrainSettings) -> None:
        prompts = self.encoder.prompts(examples)
        answers = self.encoder.answers([example.answers[0] for example in examples])
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=settings.learning_rate, fused=True)
        batches = _by_length([p.length + len(a) for p, a in zip(prompts, answers)], settings.batch_size)
        for _ in range(settings.epochs):
            for number in torch.randperm(len(batches)):
                batch = batches[number]
                loss = -self.logprobs([prompts[n].adapted for n in batch], [answers[n] for n in batch]).mean()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()

    @torch.inference_mode()
    def answer(self, examples: Sequence[Example], batch_size: int, max_new_tokens: int) -> list[Tokens]:
        """Generate, then score. In the loop the answer scored is the vote's; its own costs the same."""
        prompts, end = [prompt.adapted for prompt in self.encoder.prompts(examples)], self.encoder.end
        answers: list[Tokens] = [()] * len(prompts)
        batches = _by_length([len(prompt) for prompt in prompts], batch_size)
        for batch in batches:
            inputs = self._left_padded([prompts[n] for n in batch])
            with self.accelerator.autocast():
                output = self.model.generate(
                    **inputs, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=end
                )
            for index, row in zip(batch, output[:, inputs["input_ids"].shape[1] :].tolist()):
                answers[index] = tuple(row[: row.index(end) + 1] if end in row else row)
        for batch in batches:
            self.logprobs([prompts[n] for n in batch], [answers[n] for n in batch]).tolist()
        return answers

    def logprobs(self, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> torch.Tensor:
        """Of every answer token in the batch, flat."""
        inputs = self._left_padded([prompt + answer[:-1] for prompt, answer in zip(prompts, answers)])
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        targets, real = self._left_padded(answers).values()
        with self.accelerator.autocast():
            logits = self.model(
                **inputs, position_ids=positions, logits_to_keep=targets.shape[1], use_cache=False
            ).logits
        return -F.cross_entropy(logits[real.bool()].float(), targets[real.bool()], reduction="none")

    def _left_padded(self, rows: Sequence[Tokens]) -> dict[str, Any]:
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
