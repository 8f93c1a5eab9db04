"""What counts as the same answer. One rule drives voting, calibration and evaluation."""

import inspect
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from lora_ens.data import entailment
from lora_ens.data.entailment import entails
from lora_ens.data.seeds import digest
from lora_ens.data.spans import sentences
from lora_ens.data.structure import parsed
from lora_ens.errors import LoraEnsError

Same = Callable[[str, str], bool]
Match = str | float | Same

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
MAX_CALL_DEPTH = 4


def normalised(text: str) -> str:
    """With one spelling of line breaks and of accents, whichever system saved it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", normalised(text).lower().translate(_NO_PUNCTUATION)).split()


def squad_f1(answer: str, gold: str) -> float:
    ours, theirs = Counter(squad_words(answer)), Counter(squad_words(gold))
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0


def exact_key(text: str) -> str:
    """JSON writes true, Python True and a spreadsheet TRUE."""
    text = normalised(text).strip()
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def same_text(answer: str, gold: str) -> bool:
    return exact_key(answer) == exact_key(gold)


def same_words(answer: str, gold: str) -> bool:
    return squad_words(answer) == squad_words(gold)


def same_number(answer: str, gold: str) -> bool:
    try:
        return same_text(answer, gold) or Decimal(answer) == Decimal(gold)
    except InvalidOperation:
        return False


def same_json(answer: str, gold: str) -> bool:
    return same_text(answer, gold) or ((record := parsed(answer)) is not None and record == parsed(gold))


def same_meaning(answer: str, gold: str) -> bool:
    """Each entails the other (Kuhn et al. 2023)."""
    first, second = sorted([answer, gold])  # so that either order finds the cached verdict
    return same_text(answer, gold) or (entails(first, second) and entails(second, first))


def supports(same: Same, text: str, sentence: str) -> bool:
    """Whether a text says what the sentence says."""
    if same is same_meaning:
        return entails(text, sentence)
    return any(same(sentence.strip(), text[slice(*own)].strip()) for own in sentences(text))


RULES: dict[str, Same] = {
    "exact": same_text,
    "squad": same_words,
    "numeric": same_number,
    "json": same_json,
    "semantic": same_meaning,
}


def matcher(match: Match) -> Same:
    if callable(match):
        return match
    if isinstance(match, str) and match in RULES:
        if match == "semantic":
            entailment.load()  # to fail now, and not after training
        return RULES[match]
    if isinstance(match, int | float) and 0 < match <= 1:
        return lambda answer, gold: same_text(answer, gold) or squad_f1(answer, gold) >= match
    raise LoraEnsError(
        f"match is {match!r}; it must be {', '.join(map(repr, RULES))}, "
        "an F1 threshold above 0 and at most 1, or a function of two answers."
    )


def is_right(same: Same, answer: str, golds: Iterable[str]) -> bool:
    """An empty gold answer says that there is none, and no rule can make another answer equal to that."""
    return any(same(answer, gold) if gold else not answer.strip() for gold in golds)


def describe(match: Match) -> str | float | dict[str, str]:
    """The rule as it is saved. A function is only named: loading must never run stored code."""
    return {"function": getattr(match, "__name__", type(match).__name__)} if callable(match) else match


def identify(match: Match) -> str | float | dict[str, str]:
    """As `describe`, with a hash of a function's code: all lambdas have one name."""
    described = describe(match)
    return described | {"code": digest(_behaviour(match))[:16]} if isinstance(described, dict) else described


def _behaviour(value: Any, depth: int = MAX_CALL_DEPTH) -> Any:
    """The code of a function and the constants that it reads, as JSON's types."""
    if value is None or isinstance(value, str | bytes | int | float | re.Pattern):
        return repr(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    parts: Iterable[Any] = ()
    if isinstance(value, tuple):
        return [_behaviour(own, depth) for own in value]
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, _behaviour(value.co_consts, depth)]
    if inspect.isfunction(value):
        outer = inspect.getclosurevars(value)
        parts = value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()
        parts += (*sorted(outer.nonlocals.items()), *sorted(outer.globals.items()))
    elif isinstance(value, partial):
        parts = value.func, value.args, *value.keywords.items()
    elif inspect.ismethod(value):
        parts = value.__func__, *getattr(value.__self__, "__dict__", {}).items()
    elif callable(value) and not inspect.isclass(value):
        parts = getattr(value, "__name__", ""), *[value.__call__] * inspect.ismethod(value.__call__)
    return _behaviour(tuple(parts), depth - 1) if depth else None
