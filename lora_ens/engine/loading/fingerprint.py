"""Telling backbones apart under any name."""

import hashlib
from typing import Any

import torch
from torch import nn

from lora_ens.data import digest

# Settings that change a model's output and leave its weights alone, with the value that absence means.
_SETTINGS = dict.fromkeys(
    [
        *("num_attention_heads", "hidden_act", "activation_function", "use_parallel_residual"),
        *("layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps", "scale_attn_weights"),
        *("scale_attn_by_inverse_layer_idx", "rope_theta", "factor", "low_freq_factor", "high_freq_factor"),
        *("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar", "hidden_activation"),
    ]
) | {"rope_type": "default", "partial_rotary_factor": 1}


def fingerprint(model: nn.Module, declared: torch.dtype | None) -> str:
    """Hashes of the weights, of the weights rounded to the type that the config declares, and of settings.

    A model that is loaded as its config declares has only the rounded weights.
    """
    config: Any = model.config
    given = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    settings = {
        name: own if isinstance(own, str) else float(own)
        for name, usual in _SETTINGS.items()
        if (own := given.get(name)) not in (None, usual)
    }
    return "-".join([_of_weights(model, None), _of_weights(model, declared), digest(settings)[:8]])


def _of_weights(model: nn.Module, rounding: torch.dtype | None) -> str:
    """From evenly spaced values of each."""
    summary = hashlib.sha256()
    for _, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        values = weight.detach().flatten()[:: weight.numel() // 251 + 1]
        summary.update(values.to(rounding or values.dtype).float().numpy().tobytes())
    return summary.hexdigest()[:16]


def difference(saved: str, loaded: str) -> str | None:
    """What differs. Up to format version 3, a saved fingerprint has only its first part."""
    old, new = saved.split("-"), loaded.split("-")
    if not set(old[:2]) & set(new[:2]):
        return "weights"
    return "settings, such as rope_theta," if old[2:] not in ([], new[2:]) else None
