"""Where an answer stands among the words of its context and prompt. No model is involved."""

import re
from functools import lru_cache

import numpy as np

STEM = 5  # words that begin with the same so many letters count as one
REACH = 15  # words, over which a prompt word's pull falls to 1/e; the end of a sentence counts as many

_WORD = re.compile(r"\w+")
_SENTENCE_END = re.compile(r"[.!?]\s")


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _stems(text: str) -> set[str]:
    return {word[:STEM] for word in words_of(text)}


def occurrences(run: list[str], words: list[str]) -> list[int]:
    """Each place at which the run starts among the words. An empty run has none."""
    return [n for n, word in enumerate(words) if [word] == run[:1] and words[n : n + len(run)] == run]


def echo(prompt: str, answer: str) -> float:
    """The share of the answer's words that are the prompt's. An answer without words counts as all echo."""
    asked = _stems(prompt)
    return float(np.mean([word[:STEM] in asked for word in words_of(answer)] or [True]))


class _Passage:
    """A context's words, and at each the pull of every prompt word from the left and from the right."""

    def __init__(self, context: str, prompt: str) -> None:
        sentences = [words_of(sentence) for sentence in _SENTENCE_END.split(context)]
        self.words = [word for sentence in sentences for word in sentence]
        places = np.arange(len(self.words)) + REACH * np.repeat(
            range(len(sentences)), list(map(len, sentences))
        )
        stems = [word[:STEM] for word in self.words]
        asked = sorted(_stems(prompt).intersection(stems))
        found = np.array(asked, str)[:, None] == np.array(stems, str)  # [prompt words, context words]
        weights = 1 / found.sum(axis=1, keepdims=True)  # a frequent word says little of where to look
        self.left = weights * pull(found, places / REACH)
        self.right = weights * pull(found[:, ::-1], -places[::-1] / REACH)[:, ::-1]
        self.best = np.maximum(self.left, self.right).sum(axis=0).max(initial=0)

    def support(self, answer: list[str]) -> float:
        pulls = [
            np.maximum(self.left[:, n], self.right[:, n + len(answer) - 1]).sum()
            for n in occurrences(answer, self.words)
        ]
        return min(1.0, float(max(pulls) / self.best)) if pulls and self.best else 0.0


def pull(found: np.ndarray, places: np.ndarray) -> np.ndarray:
    """exp(-distance) from the nearest earlier place at which each row is true."""
    latest = np.maximum.accumulate(np.where(found, places, -np.inf), axis=1)
    earlier = np.pad(latest, ((0, 0), (1, 0)), constant_values=-np.inf)[:, :-1]
    return np.exp(earlier - places)


_passage = lru_cache(32)(_Passage)


@lru_cache(32)
def support(context: str, prompt: str, answer: str) -> float:
    """How near the answer stands to the prompt's words: 1 at the context's best place, 0 if absent."""
    return _passage(context, prompt).support(words_of(answer)) if context else 0.0
