"""Loading a model through Transformers, if tree attention is right for it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lora_ens.errors import LoraEnsError, first_line, listed
from lora_ens.language.attention import tree_attention
from lora_ens.language.fingerprint import fingerprint

# Tested against PEFT. Others may have what tree attention ignores, such as ALiBi or soft caps.
ARCHITECTURES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
ATTENTION = "lora_ens_tree"
SAMPLE_TEXT = " Two  Words,\n12345 é"


def load(name: str, dtype: torch.dtype | str, revision: str | None) -> tuple[Any, Any, str]:
    """The tokenizer, the model and its fingerprint."""
    AttentionInterface.register(ATTENTION, tree_attention)
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        declared = config.dtype
        _require_supported(config)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if tokenizer.eos_token_id is None:
            raise LoraEnsError("its tokenizer has no end-of-text token to end answers with.")
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            attn_implementation=ATTENTION,
            use_safetensors=True,
            revision=revision,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise LoraEnsError(
                f"its files lack {listed(missing)}, which would be random. Give a whole language model."
            )
    except (OSError, ValueError, SafetensorError) as error:
        raise LoraEnsError(f"Cannot load the backbone {name!r}: {first_line(error)}") from error
    for copy in ("_vocab", "_merges"):  # 19 MB for GPT-2, which only its constructor reads
        vars(tokenizer).pop(copy, None)
    return tokenizer, model, fingerprint(model, declared)


def require_same_tokenizer(folder: Path, ours: Any) -> None:
    """An adapter that was saved with its own tokenizer expects that one's tokens."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return
    try:
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise LoraEnsError(f"Cannot read the tokenizer in {folder}: {first_line(error)}") from error

    def behaviour(tokenizer: Any) -> tuple[Any, ...]:
        return tokenizer.get_vocab(), tokenizer.eos_token_id, tokenizer.encode(SAMPLE_TEXT)

    if behaviour(theirs) != behaviour(ours):
        raise LoraEnsError(
            f"{folder} holds a tokenizer that differs from the backbone's. Save the backbone with that "
            "tokenizer in a folder, and pass it as backbone=."
        )


def _require_supported(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise LoraEnsError(f"its architecture is {config.model_type!r}, not {listed(ARCHITECTURES, 'or')}.")
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        raise LoraEnsError(
            "its rotary positions are longrope, which changes with the longest prompt of a batch."
        )
    if getattr(config, "quantization_config", None):
        raise LoraEnsError("its weights are stored quantised. Give the plain model, and set precision.")


def positions(config: Any) -> int:
    """The most tokens in one example. Within a sliding window, attention is the ordinary kind."""
    return min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 2**62)


def cache_shape(config: Any) -> tuple[int, int, int]:
    """Layers, key heads and head size."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, heads, size
