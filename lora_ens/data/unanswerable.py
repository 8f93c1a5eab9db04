"""Unanswerable examples, made from answerable ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lora_ens.data.examples import NO_ANSWER, Example
from lora_ens.data.seeds import stream
from lora_ens.data.spans import sentences, spans_of
from lora_ens.data.windows import terms

NEIGHBOURS = 8  # the contexts most like its own, among which a prompt gets another
MAX_CANDIDATES = 5000  # so that the search for them takes linear time
RARE_SHARE = 0.1  # of the contexts, which hold a rare word


def without_answer(example: Example) -> Example | None:
    """Its context less each sentence that holds a gold answer, if any is left."""
    context = example.context
    spans = [span for answer in example.answers for span in spans_of(context.lower(), answer.strip().lower())]
    rest = "".join(
        context[start:end]
        for start, end in sentences(context)
        if not any(first < end and start < last for first, last in spans)
    ).strip()
    return replace(example, context=rest, answers=NO_ANSWER, typed_context="") if spans and rest else None


class _Swaps:
    """A prompt that fits other contexts too, such as "What is the total?", is never moved."""

    def __init__(self, examples: Sequence[Example]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.contexts = list(dict.fromkeys(example.context for example in examples))
        self.asked = Counter(prompt for prompt, _ in {(e.prompt.casefold(), e.context) for e in examples})
        self.words = {context: {"", *terms(context)} for context in self.contexts}
        self.holders = Counter(word for own in self.words.values() for word in own)
        self.vectors = TfidfVectorizer(analyzer=self.words.get).fit_transform(self.contexts)
        self.numbers = {context: number for number, context in enumerate(self.contexts)}

    def moved(self, example: Example, random: np.random.Generator) -> Example | None:
        """To a like context that lacks the answer, and a rare word that ties the prompt to its own."""
        most, number = max(1, RARE_SHARE * len(self.contexts)), self.numbers[example.context]
        ties = {w for w in self.words[example.context] & {*terms(example.prompt)} if self.holders[w] <= most}
        if not ties or self.asked[example.prompt.casefold()] > 1:
            return None
        first = number - number % MAX_CANDIDATES
        likeness = (self.vectors[first : first + MAX_CANDIDATES] @ self.vectors[number].T).toarray()[:, 0]
        for other in random.permutation(np.argsort(-likeness, kind="stable")[: 1 + NEIGHBOURS]):
            context = self.contexts[first + other]
            holds_answer = any(answer.strip().lower() in context.lower() for answer in example.answers)
            if context and ties - self.words[context] and not holds_answer:
                return replace(example, context=context, answers=NO_ANSWER, typed_context="")
        return None


def make_unanswerable(examples: Sequence[Example], count: int) -> list[Example]:
    """Up to `count`. In turn, a prompt gets another context, or its own without the answer."""
    if not count:
        return []
    random, swaps, made = stream("unanswerable"), _Swaps(examples), list[Example]()
    for index in random.permutation(len(examples)):
        if len(made) < count and (example := examples[index]).context and example.answers != NO_ANSWER:
            moved = None if len(made) % 2 else swaps.moved(example, random)
            made += filter(None, [moved or without_answer(example) or swaps.moved(example, random)])
    return made
