"""`LoraEnsemble` and its storage."""
