"""From an answer's tokens and the members' evidence to a `Prediction`."""

from collections.abc import Sequence
from dataclasses import replace

from lora_ens.examples import Example
from lora_ens.language.template import Encoder, Prompt
from lora_ens.language.tree import Tokens
from lora_ens.prediction import Prediction
from lora_ens.uncertainty import Evidence


class Recorder:
    """It encodes the prompts, so that it can give the measures their texts."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._texts: dict[Prompt, tuple[str, str]] = {}  # the context, as far as it is read, and the prompt

    def prompts(self, examples: Sequence[Example], first: int) -> list[Prompt]:
        prompts = self.encoder.prompts(examples, first)
        for index, (prompt, example) in enumerate(zip(prompts, examples)):
            start, end = self.encoder.excerpts.get(index, (None, None))
            self._texts[prompt] = example.context[start:end], example.prompt
        return prompts

    def with_texts(self, prompt: Prompt, answer: Tokens, evidence: Evidence) -> Evidence:
        context, question = self._texts[prompt]
        return replace(evidence, context=context, prompt=question, answer=self.encoder.text(answer))

    def record(self, prompt: Prompt, answer: Tokens, evidence: Evidence) -> Prediction:
        return self.prediction(answer, self.with_texts(prompt, answer, evidence))

    def prediction(self, answer: Tokens, evidence: Evidence) -> Prediction:
        """Of evidence that has its texts."""
        pieces, cut_off = [self.encoder.piece(token) for token in answer], answer[-1] != self.encoder.end
        return Prediction.from_evidence(pieces, list(answer), cut_off, evidence)
