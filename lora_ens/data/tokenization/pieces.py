"""Tokenising the pieces of one text apart, so that each gets the tokens that it has in the whole."""

from typing import Any

from lora_ens.data.tokenization import Tokens

_ANCHOR = "\ue000"  # no vocabulary joins it to what follows


def adds_space(tokenizer: Any) -> bool:
    """Whether it puts a space before any text, as SentencePiece does."""
    alone, anchor, after = (
        tokenizer.encode(own, add_special_tokens=False) for own in ("a", _ANCHOR, f"{_ANCHOR}a")
    )
    return anchor + alone != after


class Pieces:
    """With `joined`, a piece that is not the first is read after an anchor, which takes the added space."""

    def __init__(self, tokenizer: Any, joined: bool) -> None:
        self.tokenizer = tokenizer
        self._anchor = self.first(_ANCHOR) if joined and adds_space(tokenizer) else ()
        self._letter = self.first("a") if self._anchor else ()

    def first(self, text: str, special: bool = False) -> Tokens:
        """Unless it is `special`, a typed "<|endoftext|>" stays ordinary text."""
        return tuple(
            self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=not special, verbose=False
            )
        )

    def later(self, text: str, special: bool = False) -> Tokens:
        return self.first(_ANCHOR * bool(self._anchor) + text, special)[len(self._anchor) :]

    def text(self, tokens: Tokens) -> str:
        """Of a later piece."""
        decoded = self.tokenizer.decode([*self._letter, *tokens], clean_up_tokenization_spaces=False)
        return decoded.partition("a")[2] if self._letter else decoded
