"""Confidence in answers from elsewhere, learned from rows that say which of them are correct."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lora_ens.confidence.abstention import Outcomes, Threshold, lowest_safe_score, out_of_reach
from lora_ens.confidence.calibration import CALIBRATED_MEASURES, Calibrator
from lora_ens.data import Example
from lora_ens.data.splitting import folds_of, groups_of
from lora_ens.errors import LoraEnsError
from lora_ens.inference.calibration import scores_of
from lora_ens.inference.prediction import Prediction

MEASURES = (*(name for name in CALIBRATED_MEASURES if name != "votes"), "support", "length")
CONDITIONS = ("members", "precision", "estimator")


@dataclass(frozen=True)
class Judge:
    calibrator: Calibrator
    conditions: dict[str, Any]  # it applies only while these hold
    threshold: Threshold | None = None

    @classmethod
    def fit(
        cls, scored: Sequence[Prediction], rows: Sequence[Example], now: dict[str, Any], goal: tuple
    ) -> "Judge":
        """With a `max_error` in the goal, half of the prompts teach, and the others test the threshold."""
        if None in (verdicts := [own.correct for own in rows]):
            raise LoraEnsError(f"The answer to {rows[verdicts.index(None)].prompt[:60]!r} has no verdict.")
        (max_error, probability), right = goal, np.array(verdicts)
        tested = folds_of(rows, 2).astype(bool) & (max_error is not None)
        taught = [p.measures if p.is_whole else None for p, own in zip(scored, tested) if not own]
        calibrator = Calibrator.fit(taught, right[~tested].tolist(), usual=MEASURES)
        judge = cls(calibrator, {name: now[name] for name in CONDITIONS})
        if max_error is None:
            return judge
        scores = scores_of(list(map(judge, scored)), "confidence")
        outcomes = Outcomes(scores, right.astype(float), groups_of(rows)).only(tested)
        if (value := lowest_safe_score(outcomes, max_error, probability)) is None:
            raise out_of_reach(outcomes, max_error, probability)
        share = float(np.mean(outcomes.scores >= value))
        threshold = Threshold("confidence", value, max_error, probability, share, int(tested.sum()), {})
        return replace(judge, threshold=threshold)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Judge":
        threshold = saved["threshold"] and Threshold(**saved["threshold"])
        return cls(Calibrator(**saved["calibrator"]), saved["conditions"], threshold)

    def holds(self, now: dict[str, Any]) -> bool:
        return self.conditions.items() <= now.items()

    def __call__(self, p: Prediction) -> Prediction:
        """`p.confidence`, if it has one, is what its novelty leaves of 1."""
        own = float(self.calibrator([p.measures if p.is_whole else None])[0])
        p = replace(p, confidence=own * (1 if p.confidence is None else p.confidence))
        return (
            replace(p, abstain=bool(scores_of([p], "confidence")[0] < self.threshold.value))
            if self.threshold
            else p
        )
