"""Answers that are classes: which there are, and which of them training saw."""

import logging
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from lora_ens.data import Example, digest, grouped
from lora_ens.data.matching import Same, exact_key
from lora_ens.errors import LoraEnsError, listed
from lora_ens.settings import MAX_CHOICES, AnswerSettings

logger = logging.getLogger(__name__)

MIN_ROWS_A_CLASS = 4  # on average, for answers that were not declared as choices to count as classes


def _hash(answer: str) -> str:
    return digest(exact_key(answer))[:10]


def _spelling(answer: str) -> Decimal | str:
    try:
        if (number := Decimal(answer)).is_finite():
            return number
    except InvalidOperation:
        pass
    return unicodedata.normalize("NFKC", answer).casefold().rstrip(".")


def _check_spellings(answers: Iterable[str], same: Same, as_choices: bool) -> None:
    for alike in grouped(answers, _spelling):
        if len(alike) == 1 or (not as_choices and same(alike[0], alike[-1])):
            continue
        if as_choices and isinstance(_spelling(alike[0]), Decimal):
            raise LoraEnsError(
                f"The answers {listed(alike)} are one number, and would be separate choices. "
                "Spell them alike or, if they do differ, list the choices."
            )
        logger.warning("%s differ only in spelling, and will be separate classes.", listed(alike))


def choices_for(
    examples: Sequence[Example], wish: Any, saved: list[str] | None, same: Same
) -> list[str] | None:
    """The choices that an ensemble has after training on these examples."""
    found = {exact_key(own): own.strip() for example in examples for own in example.answers[:1]}
    if isinstance(wish, str) and wish == "auto":
        every = {exact_key(own): own.strip() for example in examples for own in example.answers}
        known = {exact_key(own): own for own in saved or ()}
        if every.keys() - known.keys():
            _check_spellings((found | known).values(), same, as_choices=True)
        wish = sorted((every | known).values())
    choices = saved if wish is None else AnswerSettings(choices=wish).choices or None
    if not choices and len(found) <= MAX_CHOICES:
        numbers = [own for own in found.values() if isinstance(_spelling(own), Decimal)]
        _check_spellings(found.values() if _are_classes(len(found), examples) else numbers, same, False)
    return choices


def _are_classes(count: int, examples: Sequence[Example]) -> bool:
    return count <= min(MAX_CHOICES, len(examples) / MIN_ROWS_A_CLASS)


def _named_choices(examples: Sequence[Example], choices: Sequence[str], same: Same) -> list[list[str | None]]:
    """For each example, the choice that each of its answers is."""
    by_key = {exact_key(choice): choice for choice in choices}

    @cache
    def choice_of(answer: str) -> str | None:
        return by_key.get(exact_key(answer)) or next((own for own in choices if same(answer, own)), None)

    return [list(map(choice_of, example.answers)) for example in examples]


def _several(named: Sequence[list[str | None]]) -> str | None:
    for number, own in enumerate(named, 1):
        if len(labels := dict.fromkeys(filter(None, own))) > 1:
            return f"Example {number} has several labels, {listed(labels)}, but only one choice is predicted."
    return None


def as_choices(examples: Sequence[Example], choices: Sequence[str], same: Same) -> list[Example]:
    """Members must learn the very tokens that will be scored, however an example spells them."""
    named = _named_choices(examples, choices, same)
    if several := _several(named):
        raise LoraEnsError(f"{several} Keep one, or join them into one label.")
    for number, (example, own) in enumerate(zip(examples, named), 1):
        if own[0] is None:
            raise LoraEnsError(
                f"Example {number}'s answer {example.answers[0]!r} is not among the choices. "
                "Correct it, or set choices to auto to add it."
            )
    return [replace(example, answers=(str(own[0]),)) for example, own in zip(examples, named)]


def trained_classes(examples: Sequence[Example], earlier: Iterable[str], declared: bool) -> list[str]:
    """As hashes, since a manifest quotes no example."""
    new = {_hash(example.answers[0]) for example in examples}
    return sorted({*earlier, *(new if declared or earlier or _are_classes(len(new), examples) else ())})


def are_trained(choices: Sequence[str], classes: Sequence[str]) -> bool:
    return 2 * len(set(map(_hash, choices)).intersection(classes)) >= len(choices)


def warn_of_labels(
    examples: Sequence[Example], choices: Sequence[str] | None, classes: Sequence[str], same: Same
) -> None:
    """Of labelled examples that an ensemble is to be judged on."""
    named, known = _named_choices(examples, choices or (), same), set(classes)
    if several := _several(named):
        logger.warning("%s Any of them counts as right.", several)

    def is_new(answer: str, choice: str | None) -> bool:
        return bool((choices and not choice) or (known and _hash(choice or answer) not in known))

    new = [e.answers[0] for e, own in zip(examples, named) if all(map(is_new, e.answers, own))]
    if new:
        logger.warning(
            "Training never saw %s, the answer to %d of these examples.", listed(dict.fromkeys(new)), len(new)
        )
