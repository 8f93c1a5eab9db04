"""From an answer's tokens and the members' evidence to a `Prediction`."""

from collections.abc import Sequence
from dataclasses import replace

from lora_ens.confidence.measures import Evidence
from lora_ens.data import Example
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Encoder, Prompt
from lora_ens.inference.prediction import Prediction


class Recorder:
    """It encodes the prompts, so that it can give the measures their texts. Errors number from `first`."""

    def __init__(self, encoder: Encoder, examples: Sequence[Example], first: int = 1) -> None:
        self.encoder, self.prompts = encoder, encoder.prompts(examples, first)
        self._examples = dict(zip(self.prompts, examples))
        self.texts = {
            prompt: (own.context[slice(*encoder.excerpts.get(index, [None]))], own.prompt)
            for index, (prompt, own) in enumerate(zip(self.prompts, examples))
        }

    def read(self, prompt: Prompt) -> str:
        """All of its text that the members read."""
        return replace(self._examples[prompt], context=self.texts[prompt][0]).text

    def record(self, prompt: Prompt, answer: Tokens, evidence: Evidence) -> Prediction:
        pieces, cut_off = [self.encoder.piece(token) for token in answer], answer[-1] != self.encoder.end
        texts = self.encoder.text(answer), *self.texts[prompt]
        return Prediction.from_evidence(pieces, list(answer), cut_off, evidence, *texts)
