"""The threshold above which answers are wrong no more often than a user allows."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from lora_ens.confidence import Array
from lora_ens.errors import LoraEnsError

Score = Literal["confidence", "likelihood"]

LEVELS = 50
HOPE = 0.5  # the first test is planned for this share of the allowed errors


class TargetOutOfReach(LoraEnsError):
    """No threshold can be shown to keep errors that low."""


class Outcomes(NamedTuple):
    """Labelled rows as they came, copies included. The rows of one group are one draw."""

    scores: Array
    right: Array
    groups: NDArray[np.int64]

    def only(self, rows: Any) -> "Outcomes":
        return Outcomes(self.scores[rows], self.right[rows], self.groups[rows])

    def p_value(self, least: float, max_error: float) -> float:
        """Of the claim that over `max_error` of the answers that score at least `least` are wrong.

        Every row counts towards the error rate. The binomial test then gets the effective sample size of
        Korn and Graubard (1998), and never more than the number of groups.
        """
        _, right, groups = self.only(self.scores >= least)
        rows, errors = np.bincount(groups), np.bincount(groups, 1 - right)
        rate, size = errors.sum() / rows.sum(), float(np.count_nonzero(rows))
        if variance := ((errors - rate * rows) ** 2).sum() / rows.sum() ** 2:
            size = min(size, rate * (1 - rate) / variance)
        return 1.0 if rate == 1 else float(betainc(size * (1 - rate), size * rate + 1, 1 - max_error))


def lowest_safe_score(
    tested: Outcomes, max_error: float, probability: float, traffic: Outcomes | None = None
) -> float | None:
    """Fixed-sequence tests (Learn then Test; Angelopoulos et al. 2021), from strict to lenient.

    Testing stops at the first failure, so the tests need no correction for their number. That makes the
    first one count most: it must have enough rows to pass, and not so many that errors pile up. It is
    chosen from the scores alone, never from which answers were right.

    `traffic` adds the rows that were learned from. They cannot pass a test alone, but they can fail it.
    """
    from scipy.stats import binom

    scores, _, groups = tested.only(np.argsort(-tested.scores))
    ends = np.flatnonzero(np.diff(scores, append=-1) * scores)  # of each run of ties; 0 is never accepted
    draws = np.searchsorted(np.sort(np.unique(groups, return_index=True)[1]), ends, side="right")
    # Rows with fewer expected errors than hoped for are tested as if they had that many.
    expected = np.maximum(np.cumsum(1 - scores)[ends] / (ends + 1), HOPE * max_error)
    chances = binom.cdf(binom.ppf(1 - probability, draws, max_error) - 1, draws, expected)
    if not len(ends) or not chances.max():
        return None
    first = int(np.argmax(chances >= min(0.9, chances.max())))
    safe = None
    for least in scores[[*ends[first : -1 : max(1, len(ends) // LEVELS)], ends[-1]]].tolist():
        if any(own.p_value(least, max_error) > 1 - probability for own in (tested, traffic) if own):
            break
        safe = least
    return safe


@dataclass(frozen=True)
class Threshold:
    score: Score
    value: float
    max_error: float
    probability: float
    answered: float  # the share of the examples that it accepts
    examples: int  # distinct ones
    conditions: dict[str, Any]  # it applies only while these hold

    @property
    def promise(self) -> str:
        return (
            f"With probability {self.probability:g}, at most {100 * self.max_error:g}% of accepted answers "
            f"are wrong, on prompts like the {self.examples:,} tested. "
            f"About {self.answered:.0%} are accepted: "
            f"those with {self.score} at least {self.value:.3f}."
        )


def out_of_reach(tested: Outcomes, max_error: float, probability: float) -> TargetOutOfReach:
    fewest = int(np.ceil(np.log(1 - probability) / np.log(1 - max_error)))
    rows, draws = len(tested.right), len(np.unique(tested.groups))
    repeats = f" They count as {draws:,}, as a context or a repeated prompt counts once." * (draws < rows)
    return TargetOutOfReach(
        f"An error rate of {max_error:g} cannot be met on these {rows:,} examples, of which "
        f"{1 - tested.right.mean():.0%} were answered wrongly.{repeats} Allow more errors or give more "
        f"examples: even with none wrong, it takes {fewest}."
    )
