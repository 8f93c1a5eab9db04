"""A context as a row of words and marks, seen from one prompt."""

import re
from typing import NamedTuple

import numpy as np

from lora_ens.cues.english import FUNCTION_WORDS, is_number, topic
from lora_ens.grounding import STEM, occurrences, pull, words_of

FUNCTION_WEIGHT = 0.2
REACH = 3  # foreign words, over which a prompt word's pull falls to 1/e

_TOKEN = re.compile(r"\w+|[^\w\s]")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])[.!?]\s+(?![a-z\s])")  # not after an initial, nor before lower case
_CLAUSE_ENDS = list(",;:().")


class Span(NamedTuple):
    first: int
    last: int
    pull: float


class Passage:
    """A word is foreign if it is neither the prompt's nor a function word. Only those count as distance."""

    def __init__(self, context: str, prompt: str) -> None:
        matches = list(_TOKEN.finditer(context))
        self.tokens = [match.group() for match in matches]
        self.words = [token.casefold() for token in self.tokens]
        self.stems = [word[:STEM] for word in self.words]
        ends = [match.end() for match in _SENTENCE_END.finditer(context)]
        self.sentences = np.searchsorted(ends, [match.start() for match in matches], side="right")
        self.clauses = np.cumsum([word in _CLAUSE_ENDS for word in self.words], dtype=int)

        question = words_of(prompt)
        self.topic = topic(question)
        self.wanted = wanted = {word[:STEM]: word for word in question}
        # [prompt words, tokens]
        self.found = np.array(list(wanted), str)[:, None] == np.array(self.stems, str)
        rarity = np.log1p(1 / self.found.sum(axis=1).clip(min=1))
        weights = rarity * [FUNCTION_WEIGHT if word in FUNCTION_WORDS else 1 for word in wanted.values()]
        self.weights = weights / (weights.sum() or 1)
        self.asked = self.found.any(axis=0)
        self.content = np.array(
            [word[0].isalnum() and word not in FUNCTION_WORDS for word in self.words], bool
        )
        self.foreign = self.content & ~self.asked
        self.numbers = np.array(list(map(is_number, self.tokens)), bool)
        capitals = np.array([token[0].isupper() for token in self.tokens], bool)
        self.names = capitals & (np.diff(self.sentences, prepend=-1) == 0)

        places = np.cumsum(self.foreign) / REACH + 1000 * self.sentences  # no pull crosses a sentence's end
        self._left = pull(self.found, places - self.foreign / REACH)
        self._right = pull(self.found[:, ::-1], -places[::-1])[:, ::-1]
        self.pulls = self.weights @ np.maximum(self._left, self._right)  # that each token would have alone

    def find(self, answer: str) -> Span | None:
        """Where the answer stands; of several places, the one that the prompt's words pull the most."""
        words = [token.casefold() for token in _TOKEN.findall(answer)]
        firsts, size = occurrences(words, self.words), len(words)
        if not firsts:
            return None
        pulls = self.weights @ np.maximum(self._left[:, firsts], self._right[:, np.add(firsts, size - 1)])
        best = int(pulls.argmax())
        return Span(firsts[best], firsts[best] + size - 1, float(pulls[best]))

    def coverage(self, parts: np.ndarray, span: Span) -> np.ndarray:
        """For each of the numbered parts, the weight of the prompt's words that it holds outside the span."""
        rows, columns = self.found.nonzero()
        outside = (columns < span.first) | (columns > span.last)
        held = np.zeros((len(self.weights), parts[-1] + 1), bool)
        held[rows[outside], parts[columns[outside]]] = True
        return self.weights @ held
