"""What the classifier says of a row."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lora_ens.classifier.calibration import Calibration, Decisions
from lora_ens.classifier.labels import Labels
from lora_ens.confidence.abstention import Threshold


@dataclass(frozen=True)
class Assessment:
    """An answer, with the reasons to trust or doubt it.

    Attributes:
        answer: The label or, where rows have several, a list of them.
        confidence: The probability that all of it is right. It falls for an unfamiliar text.
        abstain: Whether to pass the text to a person: it is unfamiliar, or below the threshold.
        novelty: The share of held-out rows that lay nearer to the training data.
        unfamiliar: Whether the text is past the range in which confidence was checked.
        choices: Each label's probability.
        samples: Each member's own answer.
        likelihood: The mean over members of their probability of the answer.
        disagreement: The standard deviation of those probabilities.
    """

    answer: Any
    confidence: float
    abstain: bool
    novelty: float
    unfamiliar: bool
    choices: dict[Any, float] = field(repr=False)
    samples: list[Any] = field(repr=False)
    likelihood: float = field(repr=False)
    disagreement: float = field(repr=False)

    def summary(self) -> dict[str, Any]:
        """What the commands and the server give for an answer."""
        return {name: own for name, own in vars(self).items() if name != "samples"} | {
            "choices": {str(label): own for label, own in self.choices.items()},
            "votes": self.samples.count(self.answer) / len(self.samples),
        }


class LabelIssue(NamedTuple):
    row: int  # its position among the training rows, from 0
    label: Any
    suggested: Any
    probability: float  # of its label, under the member that left the row out


def assessments(
    decided: Decisions,
    by_member: np.ndarray,
    calibration: Calibration,
    labels: Labels,
    threshold: Threshold | None,
) -> list[Assessment]:
    own = calibration.scaling(by_member)
    likelihoods = calibration.likelihood(own, decided.chosen)
    return list(
        map(
            Assessment,
            labels.answers(decided.chosen),
            decided.confidence.tolist(),
            abstentions(decided, threshold).tolist(),
            decided.novelty.tolist(),
            decided.unfamiliar.tolist(),
            [dict(zip(labels.classes, row)) for row in decided.probabilities.tolist()],
            map(labels.answers, calibration.chosen(own).swapaxes(0, 1)),
            likelihoods.mean(axis=0).tolist(),
            likelihoods.std(axis=0).tolist(),
        )
    )


def abstentions(decided: Decisions, threshold: Threshold | None) -> np.ndarray:
    return decided.trust < threshold.value if threshold else decided.unfamiliar
