"""Where each family of models keeps its parts, and what it does to its logits."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

from torch import Tensor


class Architecture(NamedTuple):
    """The defaults are Llama's. They are tried for any model type that is not listed."""

    blocks: str = "model.layers"
    attention: str = "self_attn"  # within a block
    mlp: str = "mlp"  # within a block
    head: Callable[[Any], Any] = methodcaller("get_output_embeddings")  # a linear layer, with or without bias
    attention_softcap: str = ""  # the attention module's attribute that holds it
    logits: Callable[[Any, Tensor], Tensor] | None = None  # of the config and the head's output, elementwise


def _softcapped(config: Any, logits: Tensor) -> Tensor:
    return cap * (logits / cap).tanh() if (cap := config.final_logit_softcapping) else logits


ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "phi", "qwen2", "qwen3"], Architecture()),
    "gemma2": Architecture(attention_softcap="attn_logit_softcapping", logits=_softcapped),
    "gpt2": Architecture("transformer.h", "attn"),
    "gpt_neox": Architecture("gpt_neox.layers", "attention"),
}


def positions(config: Any) -> int:
    """The most tokens in one example. Within a sliding window or a chunk, attention is the ordinary kind."""
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return min([config.max_position_embeddings, *filter(None, windows)])


def cache_shape(config: Any) -> tuple[int, int]:
    """Key heads and head size."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return heads, size
