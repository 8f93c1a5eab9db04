"""From an example's text to tokens."""

Tokens = tuple[int, ...]
