"""How an ensemble whose answers come from contexts reads them: a long one, a window at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from lora_ens.data import Example
from lora_ens.data.spans import Span, spans_of
from lora_ens.data.tokenization.template import Encoder
from lora_ens.data.windows import Windows

WHOLE_UP_TO = 3  # windows' length
FILL = 0.8  # of the backbone's room, as tokens are denser in some places than in others


class Window(NamedTuple):
    example: Example  # with the window as its context
    span: Span | None  # in the whole context; None if it is the whole
    prior: float  # that it holds the answer, if any window does


@dataclass(frozen=True)
class Extraction:
    no_answer: bool  # members learned to write the end marker at once where the context has no answer
    spans: bool  # decoding is held to spans
    window: int  # characters

    def windows(self, encoder: Encoder, examples: Sequence[Example]) -> list[list[Window]]:
        """For each example, those that could hold its answer."""
        return [
            [_cut(example, *own) for own in windows.likely(example.prompt).items()]
            if windows
            else [Window(example, None, 1.0)]
            for example, windows in self._divided(encoder, examples)
        ]

    def gold_windows(self, encoder: Encoder, examples: Sequence[Example]) -> list[Example]:
        """Each labelled example with the likeliest window that holds its answer, to learn from."""

        def best(example: Example, windows: Windows) -> Example:
            def merit(pair: tuple[Span, float]) -> tuple[bool, float]:
                text = example.context[slice(*pair[0])].lower()
                return bool(spans_of(text, example.answers[0].strip().lower())), pair[1]

            return _cut(example, *max(zip(windows.spans, windows.priors(example.prompt)), key=merit)).example

        return [best(own, windows) if windows else own for own, windows in self._divided(encoder, examples)]

    def _divided(
        self, encoder: Encoder, examples: Sequence[Example]
    ) -> Iterator[tuple[Example, Windows | None]]:
        encoder.prompts(examples)
        fitting, divide = encoder.excerpts, lru_cache(16)(Windows)
        for index, example in enumerate(examples):
            if span := fitting.get(index):
                yield example, divide(example.context, min(self.window, int(FILL * (span[1] - span[0]))))
            else:
                is_long = len(example.context) > WHOLE_UP_TO * self.window
                yield example, divide(example.context, self.window) if is_long else None


def _cut(example: Example, span: Span, prior: float) -> Window:
    text = example.context[slice(*span)]
    start = span[1] - len(text.lstrip())
    cut = replace(example, context=text.strip(), typed_context="")
    return Window(cut, (start, start + len(cut.context)), prior)
