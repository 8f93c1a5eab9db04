"""Whether one English text follows from another, by a small model of natural language inference."""

from functools import cache, lru_cache, partial
from heapq import nlargest
from typing import Any

from lora_ens.data.spans import sentences
from lora_ens.data.windows import terms
from lora_ens.errors import LoraEnsError, first_line

MODEL = "cross-encoder/nli-deberta-v3-xsmall"
SURE = 0.8  # the probability of entailment that counts. At a half, opposites in other languages would pass.
WINDOW = 500  # tokens in a premise and a sentence together
NEAREST = (
    3  # sentences of a premise. The model learned short ones, and finds anything entailed by a long one.
)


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
    """Each sentence of the text must follow from those of the premise that share the most words with it."""
    said, claims = (
        [part for span in sentences(own) if (part := own[slice(*span)].strip())] for own in (premise, text)
    )

    def nearest(claim: str) -> str:
        words = set(terms(claim))
        places = nlargest(NEAREST, range(len(said)), key=lambda n: len(words.intersection(terms(said[n]))))
        return " ".join(said[n] for n in sorted(places))

    return bool(said and claims) and all(own in said or _follows(nearest(own), own) for own in claims)


@lru_cache(2**16)
def _follows(premise: str, sentence: str) -> bool:
    """One pair at a time, so that no verdict depends on another."""
    tokenizer, model = load()
    inputs = tokenizer(premise, sentence, split_special_tokens=True, return_tensors="pt", verbose=False)
    if inputs["input_ids"].shape[1] > WINDOW:
        return False
    return bool(model(**inputs).logits.softmax(dim=1)[0, model.config.label2id["entailment"]] >= SURE)
