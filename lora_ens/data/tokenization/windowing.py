"""A row of text columns as the windows of tokens that an encoder reads."""

from collections.abc import Sequence
from typing import Any

from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import MAX_CHARACTERS_PER_POSITION
from lora_ens.errors import LoraEnsError

Text = tuple[Tokens, ...]  # its windows

WINDOW_TOKENS = 256  # sentence encoders are trained on no longer ones
MAX_TEXT_TOKENS = 32_768


def size_of(text: Text) -> int:
    return sum(map(len, text))


class Windowing:
    def __init__(self, tokenizer: Any, positions: int) -> None:
        self.tokenizer = tokenizer
        first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
        # A causal model's first state is unlike all others, so an end marker takes that place.
        self.uncounted = int(None in (first, last))
        self.opening: Tokens = (tokenizer.eos_token_id if self.uncounted else first,)
        self.closing: Tokens = () if self.uncounted else (last,)
        self.separator = self.closing or self.opening
        self.room = min(WINDOW_TOKENS, positions - 2) - 2  # RoBERTa's positions start at 2

    def __call__(self, rows: Sequence[Sequence[str]]) -> list[Text]:
        """A row's cells are read as one text. A long one is cut into windows of equal length."""
        cells = [cell[: MAX_TEXT_TOKENS * MAX_CHARACTERS_PER_POSITION] for row in rows for cell in row]
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        encoded, texts = iter(self.tokenizer(cells, **options)["input_ids"] if cells else ()), []
        for number, row in enumerate(rows, 1):
            tokens = [token for _ in row for token in (*self.separator, *next(encoded))]
            tokens = tokens[1:] or tokens
            if len(tokens) > MAX_TEXT_TOKENS:
                raise LoraEnsError(
                    f"The text in row {number} has over {MAX_TEXT_TOKENS:,} tokens. Shorten it."
                )
            size = -(-len(tokens) // -(-len(tokens) // self.room))
            starts = range(0, len(tokens), size)
            texts.append(tuple((*self.opening, *tokens[n : n + size], *self.closing) for n in starts))
        return texts

    def columns(self, text: Text) -> list[int]:
        """Which column each token is of. An end marker opens a column, and any other separator closes one."""
        found, column = [], 0
        for window in text:
            found.append(column)
            for token in window[1 : len(window) - len(self.closing)]:
                found.append(column + (token == self.separator[0] and not self.closing))
                column += token == self.separator[0]
            found += [column] * len(self.closing)
        return found
