"""`LoraEnsembleClassifier` and its storage."""
