"""From the members' drafts to the candidates for the ensemble's answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from lora_ens.calibration import Calibrator, CannotCalibrate, are_extracts
from lora_ens.examples import Example
from lora_ens.matching import Same, is_right
from lora_ens.prediction import Prediction

CHOOSING_MEASURES = ("votes", "likelihood", "log_likelihood", "support", "echo", "length")
LUCK = 0.025  # a chooser is kept if its lead over the vote is less likely than this by chance


class Candidate(NamedTuple):
    draft: Prediction
    votes: float  # share of the drafts that are the same answer
    log_likelihood: float  # of their mean likelihood, each under the member that wrote it

    @property
    def measures(self) -> dict[str, float]:
        own = {"votes": self.votes, "log_likelihood": self.log_likelihood}
        return self.draft.measures | own | {"likelihood": float(np.exp(self.log_likelihood))}

    @property
    def cut_off(self) -> bool:
        return self.draft.cut_off


def rank(
    drafts: Sequence[Prediction],
    same: Same,
    ties: np.random.Generator | None = None,
    chooser: Calibrator | None = None,
) -> list[Candidate]:
    """The distinct token sequences, the winner first: that of the vote, or the one the chooser rates best.

    Ties go at random where `ties` is given, as in the paper; otherwise to the answer whose writers were
    surest. Among spellings of one answer, the most common leads.
    """
    luck = ties.random(len(drafts)) if ties else None

    def standing(draft: Prediction) -> tuple[tuple[float, ...], Candidate]:
        voters = [n for n, other in enumerate(drafts) if other is draft or same(other.answer, draft.answer)]
        sureness = np.logaddexp.reduce([drafts[n].measures["log_likelihood"] for n in voters])
        copies = sum(other.token_ids == draft.token_ids for other in drafts)
        key = len(voters), sureness if luck is None else luck[voters[0]], not draft.cut_off, copies
        return key, Candidate(draft, len(voters) / len(drafts), float(sureness - np.log(len(voters))))

    distinct = {tuple(draft.token_ids): draft for draft in drafts}.values()
    ranked = [own for _, own in sorted(map(standing, distinct), key=lambda pair: pair[0], reverse=True)]
    if chooser:
        best = ranked[int(chooser(ranked).argmax())].draft
        ranked.sort(key=lambda own: not (own.draft is best or same(own.draft.answer, best.answer)))
    return ranked


def learn_chooser(
    predictions: Sequence[Prediction], examples: Sequence[Example], same: Same
) -> Calibrator | None:
    """A rule for choosing among drafts that are taken from the context, if it clearly beats the vote."""
    if not are_extracts(predictions):
        return None
    rated = [(own, e) for p, e in zip(predictions, examples) for own in rank(p.drafts, same)]
    right = [is_right(same, own.draft.answer, example.answers) for own, example in rated]
    try:
        chooser = Calibrator.fit([own for own, _ in rated], right, CHOOSING_MEASURES)
    except CannotCalibrate:
        return None
    leads = [
        is_right(same, rank(p.drafts, same, None, chooser)[0].draft.answer, example.answers)
        - is_right(same, p.answer, example.answers)
        for p, example in zip(predictions, examples)
    ]
    wins, losses = leads.count(1), leads.count(-1)
    return chooser if wins and bdtr(losses, wins + losses, 0.5) < LUCK else None
