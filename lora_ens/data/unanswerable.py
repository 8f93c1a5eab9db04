"""Unanswerable examples, made from answerable ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lora_ens.data.example import NO_ANSWER, Example, grouped
from lora_ens.data.seeds import stream
from lora_ens.data.spans import sentences, spans_of
from lora_ens.data.windows import terms

NEIGHBOURS = 8  # the contexts most like its own, among which a prompt gets another
MAX_CANDIDATES = 5000  # so that the search for them takes linear time
RARE_SHARE = 0.1  # of the contexts, which hold a rare word


def without_answer(example: Example, filler: str = "") -> Example | None:
    """With `filler` in the place of each sentence that holds a gold answer, if any other is left."""
    context = example.context
    spans = [span for answer in example.answers for span in spans_of(context.lower(), answer.strip().lower())]
    pieces = {span: context[slice(*span)] for span in sentences(context)}
    lost = [own for own in pieces if any(first < own[1] and own[0] < last for first, last in spans)]
    if not 0 < len(lost) < len(pieces):
        return None
    for own in lost:
        pieces[own] = filler and filler + pieces[own][len(pieces[own].rstrip()) :]
    return replace(example, context="".join(pieces.values()).strip(), answers=NO_ANSWER, typed_context="")


def _holds_answer(text: str, example: Example) -> bool:
    return any(answer.strip().lower() in text.lower() for answer in example.answers)


class _Swaps:
    """Examples that keep a context's usual length, so that members cannot tell them by it."""

    def __init__(self, examples: Sequence[Example]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.contexts = list(dict.fromkeys(example.context for example in examples))
        distinct = {(own.prompt.casefold(), own.context): own for own in examples}.values()
        self.asked = {
            own[0].prompt.casefold(): own for own in grouped(distinct, lambda e: e.prompt.casefold())
        }
        self.words = {context: {"", *terms(context)} for context in self.contexts}
        self.holders = Counter(word for own in self.words.values() for word in own)
        self.vectors = TfidfVectorizer(analyzer=self.words.get).fit_transform(self.contexts)
        self.numbers = {context: number for number, context in enumerate(self.contexts)}

    def swapped(self, example: Example, random: np.random.Generator) -> Example | None:
        """A prompt that fits other contexts too, such as "What is the total?", stays; a sentence moves."""
        if len(alike := self.asked[example.prompt.casefold()]) == 1:
            return self._moved(example, random)
        own = stream("filler", example.prompt, example.context)
        if not (donor := without_answer(alike[own.integers(len(alike))])):
            return None
        filler = donor.context[slice(*own.choice(sentences(donor.context)))].strip()
        return None if _holds_answer(filler, example) else without_answer(example, filler)

    def _moved(self, example: Example, random: np.random.Generator) -> Example | None:
        """To a like context that lacks the answer, and a rare word that ties the prompt to its own."""
        most, number = max(1, RARE_SHARE * len(self.contexts)), self.numbers[example.context]
        ties = {w for w in self.words[example.context] & {*terms(example.prompt)} if self.holders[w] <= most}
        if not ties:
            return None
        first = number - number % MAX_CANDIDATES
        likeness = (self.vectors[first : first + MAX_CANDIDATES] @ self.vectors[number].T).toarray()[:, 0]
        for other in random.permutation(np.argsort(-likeness, kind="stable")[: 1 + NEIGHBOURS]):
            context = self.contexts[first + other]
            if context and ties - self.words[context] and not _holds_answer(context, example):
                return replace(example, context=context, answers=NO_ANSWER, typed_context="")
        return None


def make_unanswerable(examples: Sequence[Example], count: int) -> list[Example]:
    """Up to `count`. In turn, a prompt gets another context, or its own without the answer."""
    if not count:
        return []
    random, swaps, made = stream("unanswerable"), _Swaps(examples), list[Example]()
    for index in random.permutation(len(examples)).tolist():
        if len(made) < count and (example := examples[index]).context and example.answers != NO_ANSWER:
            swapped = None if len(made) % 2 else swaps.swapped(example, random)
            made += filter(None, [swapped or without_answer(example) or swaps.swapped(example, random)])
    return made
