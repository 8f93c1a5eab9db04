"""Loading a model and its tokenizer through Transformers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lora_ens.engine.loading.architectures import ARCHITECTURES
from lora_ens.engine.loading.fingerprint import fingerprint
from lora_ens.errors import LoraEnsError, first_line, listed

SAMPLE_TEXT = " Two  Words,\n12345 é"


def load(name: str, dtype: torch.dtype | str, revision: str | None) -> tuple[Any, Any, str]:
    """The tokenizer, the model and its fingerprint."""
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
            attn_implementation="eager",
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
    # Experts each take some of the tokens, so they could not tell whose adapter applies.
    has_experts = any("expert" in name and value for name, value in config.to_dict().items())
    model = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if has_experts or not (model and model.is_backend_compatible()):
        raise LoraEnsError(
            f"its architecture is {config.model_type!r}, not one like {listed(ARCHITECTURES, 'or')}."
        )
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        raise LoraEnsError(
            "its rotary positions are longrope, which changes with the longest prompt of a batch."
        )
    if getattr(config, "quantization_config", None):
        raise LoraEnsError("its weights are stored quantised. Give the plain model, and set precision.")
