"""Speculative drafts by prompt lookup, for an answer that copies its context, its prompt or itself."""

from lora_ens.data.tokenization import Tokens

MAX_DRAFT_TOKENS = 8


def speculative_draft(source: Tokens, written: Tokens, most: int) -> Tokens:
    """What followed the answer's last tokens when they were last seen: as many tokens as match."""
    text = "".join(map(chr, source + written))  # to search it as a string
    for length in range(min(len(written), MAX_DRAFT_TOKENS), 0, -1):
        if (found := text.rfind(text[-length:], 0, -1)) >= 0:
            after = text[found + length :] * MAX_DRAFT_TOKENS  # a loop goes on looping
            return tuple(map(ord, after[: min(most, length)]))
    return ()
