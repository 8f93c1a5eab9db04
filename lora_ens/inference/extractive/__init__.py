"""Measures of an answer that was taken from a context. They need no model."""
