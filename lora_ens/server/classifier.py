"""A classifier, behind the calls that the server makes of an ensemble."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lora_ens.classifier.model import LoraEnsembleClassifier
from lora_ens.classifier.records import Assessment
from lora_ens.classifier.texts import cells_of
from lora_ens.data import Example
from lora_ens.data.tokenization.windowing import size_of
from lora_ens.errors import LoraEnsError, listed
from lora_ens.settings import AnswerSettings


class ServedClassifier:
    def __init__(self, model: LoraEnsembleClassifier) -> None:
        self.model, self.threshold, self.members = model, model.threshold, model.fitted_.committee.members

    def predict(self, examples: Sequence[Example], **settings: Any) -> list[Assessment]:
        if given := [
            name for name, own in asdict(AnswerSettings()).items() if settings.get(name, own) != own
        ]:
            raise LoraEnsError(f"This is a classifier, which does not take {listed(given)}.")
        return self.model.assess([cells_of(own, self.model.fitted_.columns) for own in examples])

    def prompt_tokens(self, examples: Sequence[Example]) -> int:
        fitted = self.model.fitted_
        return sum(
            map(
                size_of,
                fitted.committee.encoder.windowing([cells_of(own, fitted.columns) for own in examples]),
            )
        )

    def why_no_confidence(self, **_: Any) -> None:
        return None

    why_no_abstention = why_no_confidence
