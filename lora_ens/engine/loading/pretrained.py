"""Loading a model and its tokenizer through Transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from lora_ens.engine.loading.architectures import ARCHITECTURES
from lora_ens.engine.loading.fingerprint import fingerprint
from lora_ens.errors import LoraEnsError, first_line, listed

SAMPLE_TEXT = " Two  Words,\n12345 é"


def load(name: str, dtype: torch.dtype | str, revision: str | None) -> tuple[Any, Any, str]:
    """The tokenizer, the language model and its fingerprint."""
    with _loading(name):
        config, tokenizer = _config_and_tokenizer(name, revision, _require_supported)
        if tokenizer.eos_token_id is None:
            raise LoraEnsError("its tokenizer has no end-of-text token to end answers with.")
        declared, options = config.dtype, {"dtype": dtype, "attn_implementation": "eager"}
        model = _whole(AutoModelForCausalLM, name, config=config, revision=revision, **options)
    return tokenizer, model, fingerprint(model, declared)


def load_encoder(name: str, revision: str | None) -> tuple[Any, Any, str]:
    """The same, of a model without any head."""
    with _loading(name):
        config, tokenizer = _config_and_tokenizer(name, revision, _require_encoder)
        declared, config.use_cache = config.dtype, False
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it would list the head that is left out
        try:
            model = _whole(AutoModel, name, config=config, revision=revision, dtype=torch.float32)
        finally:
            transformers.logging.set_verbosity(verbosity)
    model.pooler = None
    return tokenizer, model, fingerprint(model, declared)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise LoraEnsError(f"Cannot load the backbone {name!r}: {first_line(error)}") from error


def _config_and_tokenizer(name: str, revision: str | None, check: Callable[[Any], None]) -> tuple[Any, Any]:
    check(config := AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False))
    if getattr(config, "quantization_config", None):
        raise LoraEnsError("its weights are stored quantised. Give the plain model, and set precision.")
    return config, AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def _whole(kind: Any, name: str, **options: Any) -> Any:
    model, report = kind.from_pretrained(name, use_safetensors=True, output_loading_info=True, **options)
    if missing := sorted(own for own in report["missing_keys"] if not own.startswith("pooler.")):
        raise LoraEnsError(
            f"its files lack {listed(missing)}, which would be random. Give a whole language model."
        )
    return model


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


def _require_encoder(config: Any) -> None:
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder:
        _require_supported(config)
