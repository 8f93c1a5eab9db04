"""The little that the cues know of English. In another language, those that rest on it say less."""

STEM = 5  # words that begin with the same so many letters count as one


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ARTICLES = _set("a an the")
CONJUNCTIONS = _set("and or")
QUESTION_WORDS = _set("what which who whom whose when where why how")
FUNCTION_WORDS = (ARTICLES | CONJUNCTIONS | QUESTION_WORDS) | _set(
    "of in on at to for by with from as into during "
    "but is are was were be been being that this these those it its their his her they he she "
    "do does did has have had not than many much"
)
_VAGUE_WORDS = _set("type kind name sort")
_NUMERALS = _set(
    "one two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty "
    "hundred thousand million billion half dozen"
)


def is_number(word: str) -> bool:
    return any(map(str.isdigit, word)) or word.casefold() in _NUMERALS


def topic(words: list[str]) -> str:
    """Of a question: the stem of "river" in "Which river runs by the mill?"."""
    start = next((n for n, word in enumerate(words) if word in QUESTION_WORDS), 0)
    rest = (word for word in words[start + 1 :] if word not in FUNCTION_WORDS and word not in _VAGUE_WORDS)
    return next(rest, "")[:STEM]
