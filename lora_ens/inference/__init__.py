"""Decoding, scoring and voting."""
