"""Signs of whether an answer that was taken from a context is right. They serve only `confidence`."""
