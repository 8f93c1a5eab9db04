"""From an answer's measures to the probability that it is right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lora_ens.confidence import Array
from lora_ens.errors import LoraEnsError

MIN_OF_EACH_OUTCOME = 5  # with fewer of either, the rate of right answers is smoothed, not regressed
ENOUGH_FOR_ALL_MEASURES = 30  # of each outcome; with fewer, only likelihood is used
# A saved calibrator names its own measures, so this list can change without touching stored ensembles.
CALIBRATED_MEASURES = (
    "likelihood",
    "log_likelihood",
    "token_log_likelihood",
    "votes",
    "entropy",
    "peak_entropy",
    "mutual_information",
    "answer_reverse_mutual_information",
)
# Measures overlap heavily; the penalty keeps a few hundred rows from setting them at odds.
PENALTY = 1 / 0.3

Measured = Mapping[str, float] | None  # an answer's measures; None for one that cannot be right


class CannotCalibrate(LoraEnsError):
    """There are too few answers to learn from."""


@dataclass(frozen=True)
class Calibrator:
    """A logistic regression, held as plain numbers."""

    weights: dict[str, float]
    intercept: float
    # The most that each measure added to a logit in the examples. One far outside them adds no more.
    ceilings: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        answers: Sequence[Measured],
        right: Sequence[bool],
        names: Sequence[str] = (),
        usual: Sequence[str] = CALIBRATED_MEASURES,
        penalty: float = PENALTY,
        few: Sequence[str] = ("likelihood",),
        against: str | None = None,
        smooth: bool = True,
    ) -> "Calibrator":
        """Without `names`, the `usual` measures under their `penalty` or, for few answers, those of `few`.

        The measure `against` joins them if the answers have it, and if they show it to speak against them.
        """
        right = [hit for hit, answer in zip(right, answers) if answer]
        rows = [answer for answer in answers if answer]
        hits, misses = sum(right), len(right) - sum(right)
        if min(hits, misses) < MIN_OF_EACH_OUTCOME:
            if smooth and not names and len(rows) >= 2 * MIN_OF_EACH_OUTCOME:
                return cls._smoothed(hits, [own["likelihood"] for own in rows])
            raise CannotCalibrate(
                f"Calibration needs at least {2 * MIN_OF_EACH_OUTCOME} whole answers to learn from, "
                f"and found {hits} right and {misses} wrong."
            )
        if not names and min(hits, misses) < ENOUGH_FOR_ALL_MEASURES:
            usual, penalty = few, PENALTY
        if against and against in rows[0]:
            fitted = cls._regressed(rows, right, [*(names or usual), against], penalty)
            if fitted.weights[against] < 0:
                return fitted
        return cls._regressed(rows, right, names or usual, penalty)

    @classmethod
    def _smoothed(cls, hits: int, likelihoods: Sequence[float]) -> "Calibrator":
        """Laplace's rule of succession, at the mean likelihood and above. Below it, confidence falls."""
        logit = float(np.log((hits + 1) / (len(likelihoods) - hits + 1)))
        rise = logit + abs(logit)
        return cls(
            {"likelihood": rise / max(1e-30, float(np.mean(likelihoods)))}, -abs(logit), {"likelihood": rise}
        )

    @classmethod
    def _regressed(
        cls, answers: Sequence[Measured], right: Sequence[bool], names: Sequence[str], penalty: float
    ) -> "Calibrator":
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        # Rounding keeps the scaler from blowing up a measure that is constant but for float noise.
        features = _features(answers, names).round(5)
        scaler = StandardScaler().fit(features)
        model = LogisticRegression(alpha=penalty, max_iter=1000).fit(scaler.transform(features), right)
        weights = model.coef_[0] / scaler.scale_
        intercept, ceilings = model.intercept_[0] - weights @ scaler.mean_, (features * weights).max(axis=0)
        return cls(dict(zip(names, weights.tolist())), float(intercept), dict(zip(names, ceilings.tolist())))

    def logits(self, answers: Sequence[Measured]) -> Array:
        terms = _features(answers, list(self.weights)) * list(self.weights.values())
        ceilings = [self.ceilings.get(name, np.inf) for name in self.weights]
        return np.minimum(terms, ceilings).sum(axis=1) + self.intercept

    def __call__(self, answers: Sequence[Measured]) -> Array:
        return np.exp(-np.logaddexp(0, -self.logits(answers))) * list(map(bool, answers))


def _features(answers: Sequence[Measured], names: Sequence[str]) -> Array:
    return np.array([[own[name] if own else 0 for name in names] for own in answers]).reshape(-1, len(names))
