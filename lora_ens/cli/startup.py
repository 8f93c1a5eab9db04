"""A quick start and end for a process that answers one prompt. Most of its time would go to imports."""

import gc
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

LAZY_IN = {"lora_ens", "transformers", "peft", "accelerate"}


def as_whole_process(module: str) -> Callable[..., None]:
    """The module's `main`, after which the process ends."""
    gc.disable()
    sys.set_lazy_imports_filter(lambda importer, *_: (importer or "").partition(".")[0] in LAZY_IN)
    sys.set_lazy_imports("all")

    @wraps(main := import_module(module).main)
    def whole(*settings: Any) -> None:
        main(*settings)
        sys.stdout.flush()
        os._exit(0)  # Python's own exit would free every object first

    return whole
