"""A long context as overlapping windows, and how likely each is to hold a prompt's answer."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from lora_ens.data.spans import Span, sentences

STEM = 5  # characters
K1, B = 1.2, 0.75  # BM25's usual constants
TEMPERATURE = 1.5  # of the softmax that turns BM25 scores into probabilities
UNLIKELY = 0.04  # of the highest prior: a window below that is not read
_TERM = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese by character


def terms(text: str) -> list[str]:
    return [word[:STEM] for word in _TERM.findall(text.casefold())]


def _pieces(context: str, most: int) -> Iterator[Span]:
    """Sentences. One that is longer than `most` is cut at spaces, where it has any."""
    for start, end in sentences(context):
        while end - start > most:
            cut = context.rfind(" ", start, start + most // 2) + 1 or start + most // 2
            yield start, cut
            start = cut
        yield start, end


class Windows:
    """Runs of whole sentences, of up to `size` characters. Each starts about halfway through the last."""

    def __init__(self, context: str, size: int) -> None:
        edges = np.array([0, *(end for _, end in _pieces(context, max(2, size * 2 // 3)))])
        self.spans: list[Span] = []
        start = end = 0
        while end < len(context):
            reach = int(edges[np.searchsorted(edges, start + size, side="right") - 1])
            if reach > end:
                self.spans.append((start, end := reach))
            halfway = np.searchsorted(edges, (start + end) // 2, side="right") - 1
            start = int(edges[max(halfway, np.searchsorted(edges, start) + 1)])
        words = [terms(context[start:end]) for start, end in self.spans]
        self._counts = [Counter([*own, *pairwise(own)]) for own in words]
        lengths = np.array(list(map(len, words))) + 1
        self._damping = K1 * (1 - B + B * lengths / lengths.mean())

    def priors(self, prompt: str) -> NDArray[np.float64]:
        """By BM25 over the prompt's words and pairs of words."""
        words, scores = terms(prompt), np.zeros(len(self.spans))
        for term in dict.fromkeys([*words, *pairwise(words)]):
            counts = np.array([own[term] for own in self._counts])
            holders = np.count_nonzero(counts)
            rarity = np.log1p((len(counts) - holders + 0.5) / (holders + 0.5))
            weight = 1 if isinstance(term, str) else 0.5
            scores += weight * rarity * counts * (K1 + 1) / (counts + self._damping)
        return softmax(scores / TEMPERATURE)

    def likely(self, prompt: str) -> dict[Span, float]:
        """Those that could hold the answer, the likeliest first, with their priors."""
        priors = self.priors(prompt)
        order = np.argsort(-priors, kind="stable")
        return {self.spans[n]: float(priors[n]) for n in order if priors[n] >= UNLIKELY * priors[order[0]]}
