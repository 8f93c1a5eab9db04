"""From an example's text to tokens."""

Tokens = tuple[int, ...]


def common_start(*sequences: Tokens) -> int:
    """Its length."""
    one, other = min(sequences), max(sequences)
    return next((n for n, (a, b) in enumerate(zip(one, other)) if a != b), len(one))
