"""A context as a row of words and marks, seen from one prompt."""

import re
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lora_ens.data.spans import spans_of
from lora_ens.inference.extractive.english import FUNCTION_WORDS, STEM, is_number, topic

FUNCTION_WEIGHT = 0.2
REACH = 3  # foreign words, over which a prompt word's pull falls to 1/e

SUPPORT_REACH = 15  # the same in any words, for `support`; the end of a sentence counts as many

_TOKEN = re.compile(r"\w+|[^\w\s]")
_SENTENCE_END = re.compile(r"(?<!\b[A-Z])[.!?]\s+(?![a-z\s])")  # not after an initial, nor before lower case
_CLAUSE_ENDS = list(",;:().")


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def echo(prompt: str, answer: str) -> float:
    """The share of the answer's words that are the prompt's. An answer without words counts as all echo."""
    asked = {word[:STEM] for word in words_of(prompt)}
    return float(np.mean([word[:STEM] in asked for word in words_of(answer)] or [True]))


def _pull(found: np.ndarray, places: np.ndarray) -> np.ndarray:
    """exp(-distance) from the nearest earlier place at which each row is true."""
    latest = np.maximum.accumulate(np.where(found, places, -np.inf), axis=1)
    earlier = np.pad(latest, ((0, 0), (1, 0)), constant_values=-np.inf)[:, :-1]
    return np.exp(earlier - places)


class Span(NamedTuple):
    first: int
    last: int
    pull: float


class Pulls:
    """The pull of the prompt's words on each of a row of words. `found` is [prompt words, words]."""

    def __init__(self, words: list[str], found: np.ndarray, weights: np.ndarray, *places: np.ndarray) -> None:
        self.words, self.weights = words, weights
        self._left, self._right = _pull(found, places[0]), _pull(found[:, ::-1], -places[-1][::-1])[:, ::-1]
        self.alone = weights @ np.maximum(self._left, self._right)

    def find(self, run: list[str]) -> Span | None:
        """Of the places at which the run stands, the one with the most pull."""
        words, size = self.words, len(run)
        firsts = [n for n, word in enumerate(words) if [word] == run[:1] and words[n : n + size] == run]
        if not firsts:
            return None
        lasts = [first + size - 1 for first in firsts]
        by_word = np.maximum(self._left[:, firsts], self._right[:, lasts])
        pulls = self.weights @ by_word
        best = int(pulls.argmax())
        return Span(firsts[best], lasts[best], float(pulls[best]))


class Passage:
    """A word is foreign if it is neither the prompt's nor a function word. Only those count as distance."""

    def __init__(self, context: str, prompt: str) -> None:
        matches = list(_TOKEN.finditer(context))
        self.context, self.starts = context, [match.start() for match in matches]
        self.tokens = [match.group() for match in matches]
        self.words = [token.casefold() for token in self.tokens]
        self.stems = [word[:STEM] for word in self.words]
        ends = [match.end() for match in _SENTENCE_END.finditer(context)]
        self.sentences = np.searchsorted(ends, self.starts, side="right")
        self.clauses = np.cumsum([word in _CLAUSE_ENDS for word in self.words], dtype=int)

        question = words_of(prompt)
        self.topic = topic(question)
        self.wanted = wanted = {word[:STEM]: word for word in question}
        self.found = self._found(self.words)
        rarity = np.log1p(1 / self.found.sum(axis=1).clip(min=1))
        weights = rarity * [FUNCTION_WEIGHT if word in FUNCTION_WORDS else 1 for word in wanted.values()]
        self.weights = weights / (weights.sum() or 1)
        self.asked: Any = self.found.any(axis=0)
        self.content = np.array(
            [word[0].isalnum() and word not in FUNCTION_WORDS for word in self.words], bool
        )
        self.foreign = self.content & ~self.asked
        self.numbers = np.array(list(map(is_number, self.tokens)), bool)
        capitals = np.array([token[0].isupper() for token in self.tokens], bool)
        self.names = capitals & (np.diff(self.sentences, prepend=-1) == 0)

        places = np.cumsum(self.foreign) / REACH + 1000 * self.sentences  # no pull crosses a sentence's end
        self._pulls = Pulls(self.words, self.found, self.weights, places - self.foreign / REACH, places)
        self.pulls = self._pulls.alone

        # `support` knows no English, and stored calibrators rest on its own sentences and weights.
        sentences = list(map(words_of, re.split(r"[.!?]\s", context)))
        found = self._found(words := list(chain(*sentences)))
        places = np.arange(len(words)) / SUPPORT_REACH + np.repeat(
            range(len(sentences)), list(map(len, sentences))
        )
        self._support = Pulls(words, found, 1 / found.sum(axis=1).clip(min=1), places)

    def _found(self, words: list[str]) -> np.ndarray:
        return np.array(list(self.wanted), str)[:, None] == np.array([word[:STEM] for word in words], str)

    def support(self, answer: str) -> float:
        """How near the answer stands to the prompt's words: 1 at the context's best place, 0 if absent."""
        span, best = self._support.find(words_of(answer)), self._support.alone.max(initial=0)
        return min(1.0, float(span.pull / best)) if span and best else 0.0

    def find(self, answer: str) -> Span | None:
        return self._pulls.find([token.casefold() for token in _TOKEN.findall(answer)])

    def locate(self, answer: str) -> tuple[int, int] | None:
        """Its characters, where it has the most pull."""

        def pull(span: tuple[int, int]) -> float:
            first, last = np.searchsorted(self.starts, [span[0], span[1] - 1], side="right") - 1
            return self.pulls[first] + self.pulls[last]

        return max(spans_of(self.context, answer.strip()), key=pull, default=None)

    def coverage(self, parts: np.ndarray, span: Span) -> np.ndarray:
        """For each of the numbered parts, the weight of the prompt's words that it holds outside the span."""
        rows, columns = self.found.nonzero()
        outside = (columns < span.first) | (columns > span.last)
        held = np.zeros((len(self.weights), parts[-1] + 1), bool)
        held[rows[outside], parts[columns[outside]]] = True
        return self.weights @ held


passage_of = lru_cache(32)(Passage)


@lru_cache(32)
def support(context: str, prompt: str, answer: str) -> float:
    return passage_of(context, prompt).support(answer) if context else 0.0
