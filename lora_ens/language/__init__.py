"""LoRA ensembles of a language model."""
