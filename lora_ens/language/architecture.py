"""Loading a model through Transformers, if tree attention is right for it."""

import hashlib
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lora_ens.errors import LoraEnsError, first_line, listed
from lora_ens.language.attention import tree_attention

# Tested against PEFT. Others may have what tree attention ignores, such as ALiBi or soft caps.
ARCHITECTURES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
ATTENTION = "lora_ens_tree"


def load(name: str, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """The tokenizer and the model."""
    AttentionInterface.register(ATTENTION, tree_attention)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        _require_supported(config)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if tokenizer.eos_token_id is None:
            raise LoraEnsError("its tokenizer has no end-of-text token to end answers with.")
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, attn_implementation=ATTENTION, use_safetensors=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise LoraEnsError(f"Cannot load the backbone {name!r}: {first_line(error)}") from error
    for copy in ("_vocab", "_merges"):  # 19 MB for GPT-2, which only its constructor reads
        vars(tokenizer).pop(copy, None)
    return tokenizer, model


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


def fingerprint(model: nn.Module) -> str:
    """A hash of evenly spaced values of every weight. It tells backbones apart under any name."""
    summary = hashlib.sha256()
    for _, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        summary.update(weight.detach().flatten()[:: weight.numel() // 251 + 1].float().numpy().tobytes())
    return summary.hexdigest()[:16]
