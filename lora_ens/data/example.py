"""A prompt with its answers, and groups of them."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lora_ens.data import chat
from lora_ens.data.chat import Turn
from lora_ens.data.matching import normalised
from lora_ens.data.seeds import stream

NO_ANSWER = ("",)  # the gold answers of a prompt that its context does not answer


@dataclass(frozen=True)
class Example:
    """A prompt with its context and gold answers. Training uses the first answer."""

    prompt: str
    answers: tuple[str, ...] = ()
    context: str = ""
    kind: str = ""  # a task's own label, such as an article or a difficulty
    typed_context: str = field(default="", compare=False, repr=False)  # before `normalised`, if that differs
    turns: tuple[Turn, ...] = ()  # before the prompt: a system prompt, and the conversation so far
    chat: bool = field(default=False, compare=False, repr=False)  # whether it came as a conversation
    correct: bool | None = None  # a verdict on its answer

    def typed_offset(self, offset: int) -> int:
        """Where a place in `context` lies in the text that the user gave."""
        if not (typed := self.typed_context):
            return offset
        return bisect_right(range(len(typed) + 1), offset, key=lambda end: len(normalised(typed[:end]))) - 1

    @property
    def group(self) -> str:
        """Examples of one group are not independent, so they are split and resampled together."""
        return self.context or next((text for role, text in self.turns if role == chat.USER), self.prompt)

    @property
    def key(self) -> tuple[str, ...]:
        """All that a model reads."""
        return self.context, self.prompt, *(f"{role} {text}" for role, text in self.turns)

    @property
    def text(self) -> str:
        """All that an answer may be taken from."""
        return "\n".join(
            [*(text for role, text in self.turns if role != chat.SYSTEM), self.context, self.prompt]
        )

    def by_turn(self) -> "list[Example]":
        """One example for each of the assistant's answers in its conversation."""
        pairs = enumerate(pairwise(self.turns))
        return [
            Example(asked.content, (given.content,), turns=self.turns[:number], chat=True)
            for number, (asked, given) in pairs
            if (asked.role, given.role) == (chat.USER, chat.ASSISTANT) and given.content.strip()
        ] + [self]


def have_verdicts(examples: Sequence[Example]) -> bool:
    return 2 * sum(own.correct is not None for own in examples) > len(examples)


def grouped[T](items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def sample(examples: Sequence[Example], limit: int | None, *seed: object) -> list[Example]:
    """`limit` examples, drawn a group at a time. A smaller sample is the start of a larger one."""
    groups = grouped(examples, lambda example: example.group)
    return [example for index in stream(*seed).permutation(len(groups)) for example in groups[index]][:limit]
