"""The threshold above which answers are wrong no more often than a user allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lora_ens.errors import LoraEnsError
from lora_ens.prediction import Prediction
from lora_ens.uncertainty import Array

Score = Literal["confidence", "likelihood"]

LEVELS = 50
HOPE = 0.5  # the first test is planned for this share of the allowed errors


class TargetOutOfReach(LoraEnsError):
    """No threshold can be shown to keep errors that low."""


def lowest_safe_score(scores: Array, right: Array, max_error: float, probability: float) -> float | None:
    """Fixed-sequence binomial tests (Learn then Test; Angelopoulos et al. 2021), from strict to lenient.

    Testing stops at the first failure, so the tests need no correction for their number. That makes the
    first one count most: it must have enough rows to pass, and not so many that errors pile up. It is
    chosen from the scores alone, never from which answers were right.
    """
    from scipy.stats import binom

    order = np.argsort(-scores)
    scores, errors = scores[order], np.cumsum(1 - right[order])
    ends = np.flatnonzero(np.diff(scores, append=-1) * scores)  # of each run of ties; 0 is never accepted
    expected, rows = np.cumsum(1 - scores)[ends], ends + 1
    # Rows with fewer expected errors than hoped for are tested as if they had that many.
    chances = binom.cdf(
        binom.ppf(1 - probability, rows, max_error) - 1, rows, np.maximum(expected / rows, HOPE * max_error)
    )
    if not len(ends) or not chances.max():
        return None
    first = int(np.argmax(chances >= min(0.9, chances.max())))
    stride = max(1, len(ends) // LEVELS)
    safe = None
    for end in [*ends[first:-1:stride], ends[-1]]:
        if binom.cdf(errors[end], end + 1, max_error) > 1 - probability:
            break
        safe = float(scores[end])
    return safe


def _scores(predictions: Sequence[Prediction], score: Score) -> Array:
    return np.array([0 if p.cut_off else getattr(p, score) for p in predictions], float)


@dataclass(frozen=True)
class Threshold:
    score: Score
    value: float
    max_error: float
    probability: float
    answered: float  # the share of the examples that it accepts
    examples: int
    conditions: dict[str, Any]  # it applies only while these hold

    @classmethod
    def fit(
        cls,
        predictions: Sequence[Prediction],
        right: Sequence[bool],
        score: Score,
        max_error: float,
        probability: float,
        conditions: dict[str, Any],
    ) -> "Threshold":
        scores = _scores(predictions, score)
        value = lowest_safe_score(scores, np.array(right, float), max_error, probability)
        if value is None:
            fewest = int(np.ceil(np.log(1 - probability) / np.log(1 - max_error)))
            raise TargetOutOfReach(
                f"An error rate of {max_error:g} cannot be met on these {len(right):,} examples, of which "
                f"{1 - np.mean(right):.0%} were answered wrongly. Allow more errors or give more examples: "
                f"even with none wrong, it takes {fewest}."
            )
        return cls(
            score, value, max_error, probability, float(np.mean(scores >= value)), len(right), conditions
        )

    def abstains(self, prediction: Prediction) -> bool:
        return bool(_scores([prediction], self.score)[0] < self.value)

    @property
    def promise(self) -> str:
        return (
            f"With probability {self.probability:g}, at most {100 * self.max_error:g}% of accepted answers "
            f"are wrong, on prompts like the {self.examples:,} tested. "
            f"About {self.answered:.0%} are accepted: "
            f"those with {self.score} at least {self.value:.3f}."
        )
