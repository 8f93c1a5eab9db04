"""A conversation as tokens: through the tokenizer's chat template, or a plain one."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from lora_ens.data.chat import ASSISTANT, SYSTEM, USER, Turn
from lora_ens.data.tokenization import Tokens
from lora_ens.errors import LoraEnsError, first_line

SLOT = "\ue000"  # stands for a turn while a chat template is rendered
TEMPLATE_DAY = datetime(2024, 7, 26)  # for those that write the date: a run must resume on any day
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_WORD_JOINER = "\u2060"


def rendered(tokenizer: Any, turns: Sequence[Turn], thinking: bool = False) -> str:
    """Up to where the assistant's next answer starts, unless the last turn is the assistant's."""
    return tokenizer.apply_chat_template(
        [own._asdict() for own in turns],
        tokenize=False,
        add_generation_prompt=turns[-1].role != ASSISTANT,
        enable_thinking=thinking,
        chat_template=_TODAY.sub(
            lambda call: repr(TEMPLATE_DAY.strftime(call[2])), tokenizer.get_chat_template()
        ),
    )


class Chat:
    def __init__(self, tokenizer: Any, templated: bool, thinking: bool) -> None:
        self.tokenizer, self.templated, self.thinking = tokenizer, templated, thinking

    @cached_property
    def _special(self) -> re.Pattern[str]:
        """The first character of each special token, and of the plain template's own markers."""
        names = [own.content for own in self.tokenizer.added_tokens_decoder.values() if own.special]
        names += [] if self.templated else [f"{role.title()}:" for role in (SYSTEM, USER, ASSISTANT)]
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, names)) or '(?!)'}))(.)", re.DOTALL)

    def _text(self, turns: Sequence[Turn]) -> str:
        if self.templated:
            return rendered(self.tokenizer, turns, self.thinking)
        return "".join(f"{role.title()}: {content}\n" for role, content in turns) + "Assistant:"

    def _encoded(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def tokens(self, turns: Sequence[Turn], number: int) -> Tokens:
        """A special token that a turn spells out is broken by an invisible character, so it stays text."""
        safe = [Turn(role, self._special.sub(rf"\1{_WORD_JOINER}", content)) for role, content in turns]
        try:
            return self._encoded(self._text(safe))
        except TemplateError as error:
            raise LoraEnsError(f"The chat template refuses example {number}: {first_line(error)}") from error

    def before_answer(self) -> str:
        """A space, where the template puts one."""
        if not self.templated:
            return " "
        asked = self._text([Turn(USER, "a")])
        return " " * self._text([Turn(USER, "a"), Turn(ASSISTANT, SLOT)]).startswith(f"{asked} {SLOT}")

    def assistant_marker(self) -> Tokens:
        """The tokens that end every prompt, from the last special one on."""
        text = self._text([Turn(USER, SLOT)]).rpartition(SLOT)[2]
        openings = list(self._special.finditer(text))
        return self._encoded(text[openings[-1].start() :]) if openings else ()

    def user_marker(self) -> Tokens:
        """The tokens that open each of the user's turns. Empty if they depend on what comes before."""
        if not self.templated:
            return self._encoded("User:")
        starts = [[], [Turn(SYSTEM, "a")], [Turn(USER, "a"), Turn(ASSISTANT, "b")]]
        try:
            texts = [self._text([*own, Turn(USER, SLOT)]).partition(SLOT)[0] for own in starts]
        except TemplateError:
            return ()
        alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*map(reversed, texts)))
        shared = "".join(letters[0] for letters in alike)[::-1].rstrip()
        openings = list(self._special.finditer(shared))
        return self._encoded(shared[openings[-1].start() :]) if openings else ()
