"""A quick start for a process that answers one prompt. Most of its time would go to imports."""

import gc
import sys

LAZY_IN = {"lora_ens", "transformers", "peft", "accelerate"}


def load_less() -> None:
    gc.disable()
    sys.set_lazy_imports_filter(lambda importer, *_: (importer or "").partition(".")[0] in LAZY_IN)
    sys.set_lazy_imports("all")
