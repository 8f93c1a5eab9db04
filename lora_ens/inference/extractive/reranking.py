"""A rule that chooses among answers from a context, learned from examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from lora_ens.confidence import Array
from lora_ens.confidence.calibration import Calibrator, Measured
from lora_ens.inference.extractive.cues import TEXT_CUES

MEASURES = ("votes", "likelihood", "log_likelihood", "support", "echo", "length", *TEXT_CUES)
PENALTY = 600
RUNNERS_UP = 3
NEVER = -1e9  # the logit of an answer that cannot be right

Rated = Sequence[tuple[Measured, bool]]  # one prompt's answers, each with whether it is right


@dataclass(frozen=True)
class Reranker(Calibrator):
    """Without weights, it leaves the choice to the vote."""

    runners_up: int = 0  # answers to decode beside the members' own

    @classmethod
    def of_pairs(cls, prompts: Sequence[Rated]) -> Self:
        """From each right answer's lead over each wrong one, so that a prompt's difficulty drops out."""
        leads = [
            {name: sign * (good[name] - bad[name]) for name in MEASURES}
            for answers in prompts
            for (good, right), (bad, other) in product(answers, answers)
            if good and bad and right and not other
            for sign in (1, -1)
        ]
        fitted = Calibrator.fit(leads, [True, False] * (len(leads) // 2), MEASURES, penalty=PENALTY)
        return cls(fitted.weights, 0.0, runners_up=RUNNERS_UP)

    def log_shares(self, answers: Sequence[Measured]) -> Array:
        logits = np.where(list(map(bool, answers)), self.logits(answers), NEVER)
        logits -= logits.max()
        return logits - np.logaddexp.reduce(logits)  # without SciPy, which is slow to import


UNTRAINED = Reranker({}, 0.0, runners_up=RUNNERS_UP)
