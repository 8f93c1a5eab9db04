"""Whether one English text follows from another, by a small model of natural language inference."""

from functools import cache, lru_cache, partial
from typing import Any

from lora_ens.data.spans import sentences
from lora_ens.errors import LoraEnsError, first_line

MODEL = "cross-encoder/nli-deberta-v3-xsmall"
SURE = 0.8  # the probability of entailment that counts. At a half, opposites in other languages would pass.
WINDOW, OVERLAP, MAX_SENTENCE = 500, 64, 300  # tokens


@cache
def load() -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForSequenceClassification.from_pretrained(
            MODEL, use_safetensors=True, dtype=torch.float32
        )
    except OSError as error:
        raise LoraEnsError(f'match="semantic" cannot load {MODEL}: {first_line(error)}') from error
    for name, module in model.requires_grad_(False).named_modules():
        if name.endswith(("query_proj", "key_proj")):
            module.forward = partial(_projected, module.forward, {})
    return tokenizer, model.eval()


def _projected(project: Any, kept: dict[int, Any], x: Any) -> Any:
    """DeBERTa projects its table of positions, which is longer than any window, for every input anew."""
    if (length := x.shape[1]) <= WINDOW:
        return project(x)
    if length not in kept:
        kept[length] = project(x)
    return kept[length]


def entails(premise: str, text: str) -> bool:
    """Sentence by sentence, as the model learned single ones."""
    parts = [part for own in sentences(text) if (part := text[slice(*own)].strip())]
    said = {premise[slice(*own)].strip() for own in sentences(premise)}
    return bool(parts and premise.strip()) and all(own in said or _follows(premise, own) for own in parts)


@lru_cache(2**16)
def _follows(premise: str, sentence: str) -> bool:
    """From any window of the premise. One pair at a time, so that no verdict depends on another."""
    tokenizer, model = load()
    if len(tokenizer.encode(sentence, split_special_tokens=True, verbose=False)) > MAX_SENTENCE:
        return False
    inputs = tokenizer(
        premise,
        sentence,
        truncation="only_first",
        max_length=WINDOW,
        stride=OVERLAP,
        return_overflowing_tokens=True,
        split_special_tokens=True,
        padding=True,
        return_tensors="pt",
    )
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return bool(logits.softmax(dim=1)[:, model.config.label2id["entailment"]].max() >= SURE)
