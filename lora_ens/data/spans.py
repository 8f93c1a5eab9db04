"""Where an answer stands in its context, in any language."""

import re
from collections.abc import Iterable, Iterator

Span = tuple[int, int]  # a start and an end, in characters

EXTRACT_SHARE, SPAN_SHARE = 0.7, 0.98
_SENTENCE_END = re.compile(r"(?<!\b\w)[.!?]+[\"')\]]*\s+(?![a-z\s])|[\u3002\uff01\uff1f]\s*|\n\s*")


def splits_word(text: str, place: int) -> bool:
    """Between two digits, or two letters of a script with capitals. Others may write no spaces."""
    pair = text[max(0, place - 1) : place + 1]
    return len(pair) == 2 and (pair.isdigit() or all(own.lower() != own.upper() for own in pair))


def starts_of(context: str, text: str) -> Iterator[int]:
    """Where `text` stands at the start of a word."""
    start = -1
    while (start := context.find(text, start + 1)) >= 0:
        if not splits_word(context, start):
            yield start


def spans_of(context: str, answer: str) -> list[Span]:
    """Where it stands as whole words."""
    spans = ((start, start + len(answer)) for start in starts_of(context, answer))
    return [span for span in spans if not splits_word(context, span[1])] if answer else []


def sentences(text: str) -> list[Span]:
    """They cover the text. A line ends one too."""
    ends = sorted({*(found.end() for found in _SENTENCE_END.finditer(text)), len(text)})
    return list(zip([0, *ends], ends))


def _share_found(pairs: Iterable[tuple[str, str]]) -> float:
    found = [bool(spans_of(context, answer.strip())) for context, answer in pairs if answer]
    return sum(found) / len(found) if found else 1.0


def are_extracts(pairs: Iterable[tuple[str, str]]) -> bool:
    """Whether most answers come from their contexts, in any letter case. Empty ones do not count."""
    return _share_found((context.lower(), answer.lower()) for context, answer in pairs) >= EXTRACT_SHARE


def are_spans(pairs: Iterable[tuple[str, str]]) -> bool:
    """Whether all but a few slips are exact spans of their contexts."""
    return _share_found(pairs) >= SPAN_SHARE
