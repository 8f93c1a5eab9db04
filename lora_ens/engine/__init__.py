"""One frozen backbone that runs many LoRA adapters in one forward pass."""
