"""Guessing an answer's next tokens, where it seems to copy its context, its prompt or itself."""

from lora_ens.language.tree import Tokens

MOST_GUESSES = 8


def guess(source: Tokens, written: Tokens, most: int) -> Tokens:
    """What followed the answer's last tokens when they were last seen: as many tokens as match."""
    text = "".join(map(chr, source + written))  # to search it as a string
    for length in range(min(len(written), MOST_GUESSES), 0, -1):
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            after = text[found + length :] * MOST_GUESSES  # a loop goes on looping
            return tuple(map(ord, after[: min(most, length)]))
    return ()
