"""Cues to whether an extracted answer is right.

Saved calibrators hold a weight for each by name, so a cue's meaning must never change."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lora_ens.data.matching import squad_f1, squad_words
from lora_ens.inference.extractive.english import ARTICLES, CONJUNCTIONS, FUNCTION_WORDS, STEM
from lora_ens.inference.extractive.passage import Passage, Span, passage_of, words_of
from lora_ens.inference.prediction import Prediction


class Place(NamedTuple):
    """Whether the answer stands where the prompt points."""

    absent: float = 1
    pull: float = 0
    better_places: float = 0  # log(1 + foreign words with more pull)
    sentence_coverage: float = 0
    sentence_lag: float = 0  # behind the sentence with the most coverage
    clause_coverage: float = 0
    clause_rest: float = 0  # log(1 + other foreign words in its clause)
    alike_in_sentence: float = 0  # log(1 + other numbers, or names, if it is one)
    lead_over_alike: float = 0  # in pull

    @classmethod
    def of(cls, passage: Passage, span: Span) -> "Place":
        own = slice(span.first, span.last + 1)
        others = passage.foreign.copy()
        others[own] = False
        sentence, clauses = passage.sentences[span.first], passage.clauses[[span.first, span.last]]
        by_sentence = passage.coverage(passage.sentences, span)
        is_name = 2 * sum(token[0].isupper() for token in passage.tokens[own]) > span.last - span.first + 1
        kind = passage.numbers if passage.numbers[own].any() else passage.names & is_name
        alike = others & kind & np.diff(kind, prepend=False)  # the first of each run
        return cls(
            0,
            span.pull,
            np.log1p((passage.pulls[others] > span.pull + 1e-9).sum()),
            by_sentence[sentence],
            by_sentence.max() - by_sentence[sentence],
            passage.coverage(passage.clauses, span)[clauses].max(),
            np.log1p((others & np.isin(passage.clauses, clauses)).sum()),
            np.log1p((alike & (passage.sentences == sentence)).sum()),
            span.pull - passage.pulls[alike].max(initial=0) if kind.any() else 0,
        )


class Edges(NamedTuple):
    """Whether it begins and ends where a phrase does."""

    before_stop: float = 0
    before_comma: float = 0
    before_bracket: float = 0
    after_foreign: float = 0
    after_conjunction: float = 0
    before_topic: float = 0
    enclosed: float = 0  # by marks or the prompt's words
    cuts_name: float = 0
    asked_after: float = 0  # log(1 + the prompt's words up to the next foreign one)

    @classmethod
    def of(cls, passage: Passage, span: Span) -> "Edges":
        def word(place: int) -> str:
            return passage.words[place] if 0 <= place < len(passage.words) else "."

        def has(flags: np.ndarray, place: int) -> bool:
            return 0 <= place < len(flags) and bool(flags[place])

        before, after, names = span.first - 1, span.last + 1, passage.names
        next_content = (passage.stems[n] for n in range(after, len(names)) if passage.content[n])
        joined = after + (word(after) in ("of", "and", "for"))
        return cls(
            word(after) in (".", ";"),
            word(after) == ",",
            word(after) == "(",
            has(passage.foreign, before),
            word(before) in CONJUNCTIONS,
            next(next_content, None) == passage.topic,
            all(has(passage.asked, n) or not word(n)[0].isalnum() for n in (before, after)),
            (has(names, before) and has(names, span.first)) or (has(names, span.last) and has(names, joined)),
            np.log1p((passage.asked[after:] & (passage.foreign[after:].cumsum() == 0)).sum()),
        )


class Wording(NamedTuple):
    """Whether it looks like an answer to this question."""

    content_echo: float  # `echo`, without function words
    holds_topic: float
    loose_start: float  # a function word, and no article

    @classmethod
    def of(cls, passage: Passage, answer: str) -> "Wording":
        words = words_of(answer)
        content = [word[:STEM] for word in words if word not in FUNCTION_WORDS]
        return cls(
            float(np.mean([stem in passage.wanted for stem in content] or [True])),
            passage.topic in content,
            any(word in FUNCTION_WORDS and word not in ARTICLES for word in words[:1]),
        )


class Doubt(NamedTuple):
    """Where the members were unsure, and what else they wrote."""

    first_probability: float
    end_entropy: float
    summed_entropy: float
    drafts_likelihood: float  # the mean, each under its writer
    drafts_overlap: float  # their mean word F1 with the answer
    shorter_drafts: float  # the share that overlap it and are shorter
    rival_lead: float  # in pull, of the best draft that shares no word with it

    @classmethod
    def of(cls, p: Prediction, pulls: dict[str, float]) -> "Doubt":
        drafts, entropy = p.drafts or [p], p.token_measures["entropy"]
        overlaps = np.array([squad_f1(draft.answer, p.answer) for draft in drafts])
        sizes = np.array([len(squad_words(draft.answer)) for draft in drafts])
        rivals = [pulls[draft.answer] for draft, overlap in zip(drafts, overlaps) if not overlap]
        return cls(
            p.token_probabilities[0][1],
            entropy[-1],
            entropy.sum(),
            float(np.mean([draft.likelihood for draft in drafts])),
            overlaps.mean(),
            ((overlaps > 0) & (sizes < len(squad_words(p.answer)))).mean(),
            max([0, *(rival - pulls[p.answer] for rival in rivals)]),
        )


TEXT_CUES = Place._fields + Edges._fields + Wording._fields
CUES = TEXT_CUES + Doubt._fields


@lru_cache(32)
def text_cues(context: str, prompt: str, answer: str) -> dict[str, float]:
    """Those that need no member."""
    passage = passage_of(context, prompt)
    span = passage.find(answer)
    placed = Place.of(passage, span) + Edges.of(passage, span) if span else Place() + Edges()
    return dict(zip(TEXT_CUES, map(float, placed + Wording.of(passage, answer))))


def cues(prediction: Prediction, context: str, prompt: str) -> list[dict[str, float]]:
    """Of the ensemble's answer, then of each draft as if its member were alone."""
    read, answers = context[slice(*prediction.excerpt or (None,))], [prediction, *prediction.drafts]
    known = {own.answer: own.cues for own in (*prediction.drafts, *prediction.runners_up)}
    by_text = {own.answer: known.get(own.answer) or text_cues(read, prompt, own.answer) for own in answers}
    pulls = {text: own["pull"] for text, own in by_text.items()}
    doubts = (dict(zip(Doubt._fields, map(float, Doubt.of(own, pulls)))) for own in answers)
    return [by_text[own.answer] | doubt for own, doubt in zip(answers, doubts)]
