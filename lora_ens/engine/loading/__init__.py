"""From a pretrained model on disk to weights that the engine can multiply."""
