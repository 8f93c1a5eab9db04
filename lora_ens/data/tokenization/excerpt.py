"""The part of a long context that a prompt gets."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lora_ens.data.tokenization import Tokens

SIZE_STEP = 32  # sizes are rounded down to this, so that prompts of like length can share an excerpt
STARTS_A_WINDOW = 4


class LongContext:
    """`spans` are its tokens' characters; `words`, their text without case or spaces."""

    def __init__(self, tokens: Tokens, spans: Sequence[tuple[int, int]], words: Sequence[str]) -> None:
        self.tokens, self.spans, self.words = tokens, spans, words

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for index, word in enumerate(self.words):
            places[word].append(index)
        return places

    def best(self, words: Sequence[str], room: int) -> slice:
        """The run of at most `room` tokens that holds most of these words, near its middle if it can.

        A word counts for more the rarer it is in the context. The answer plays no part, so training and
        answering choose alike.
        """
        size = room - room % SIZE_STEP or room
        last = len(self.tokens) - size
        starts = np.unique([*range(0, last, max(1, size // STARTS_A_WINDOW)), max(0, last)])
        scores = np.zeros(len(starts))
        for word in sorted(set(words)):
            if any(map(str.isalnum, word)) and (places := self._places.get(word)):
                for margin, share in ((0, 1), (size // 4, 0.1)):
                    before, until = np.searchsorted(places, [starts + margin, starts + size - margin])
                    scores += share * (until > before) / len(places)
        start = int(starts[scores.argmax()])
        return slice(start, start + size)
