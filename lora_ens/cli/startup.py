"""A quick start for a process that answers one prompt. Most of its time would go to imports."""

import atexit
import gc
import sys
from typing import Any

LAZY_IN = {"lora_ens", "transformers", "peft", "accelerate"}


def _uncompiled(function: Any = None, *_: Any, **__: Any) -> Any:
    return function or _uncompiled


def load_less() -> None:
    gc.disable()
    atexit.register(gc.freeze)  # or the interpreter would search all objects for cycles as it ends
    sys.set_lazy_imports_filter(lambda importer, *_: (importer or "").partition(".")[0] in LAZY_IN)
    sys.set_lazy_imports("all")
    import torch

    # Nothing is compiled here, and Transformers' use of this decorator would import the whole compiler.
    torch.compiler.disable = _uncompiled
