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


def _unmarked(function: Any = None, *_: Any, **__: Any) -> Any:
    return function or _unmarked


class _Dynamo:
    """Stands for torch's compiler until anything more is asked of it than to mark a function."""

    allow_in_graph = assume_constant_result = staticmethod(_unmarked)

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch._dynamo"), name)


def spare_compiler() -> None:
    """Transformers marks some functions for torch.compile, and would import all of it to do so."""
    if sys.get_lazy_imports() == "all":  # the process is ours alone
        torch: Any = import_module("torch")
        torch._dynamo = _Dynamo()
        torch.compiler.allow_in_graph = torch.compiler.disable = _unmarked
