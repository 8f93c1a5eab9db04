"""From the members' drafts to the candidates for the ensemble's answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from lora_ens.calibration import Calibrator, CannotCalibrate, are_extracts
from lora_ens.examples import Example
from lora_ens.matching import Same, is_right
from lora_ens.prediction import Prediction
from lora_ens.splitting import folds_of, groups_of

CHOOSING_MEASURES = ("votes", "likelihood", "log_likelihood", "support", "echo", "length")
LUCK = 0.025  # a chooser is kept if its lead over the vote is less likely than this by chance
FOLDS = 5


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
        return not self.draft.is_whole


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


class Learned(NamedTuple):
    chooser: Calibrator
    held_out: list[Calibrator]  # for each example, a chooser that did not see its group


def learn_chooser(
    predictions: Sequence[Prediction], examples: Sequence[Example], same: Same
) -> Learned | None:
    """A rule for choosing among drafts that are taken from the context, if it clearly beats the vote."""
    if not are_extracts(predictions):
        return None
    folds = folds_of(examples, FOLDS).tolist()
    rated = [
        (fold, own, is_right(same, own.draft.answer, example.answers))
        for p, example, fold in zip(predictions, examples, folds)
        for own in rank(p.drafts, same)
    ]

    def without(left_out: int | None) -> Calibrator:
        rows = [row for row in rated if row[0] != left_out]
        return Calibrator.fit([row[1] for row in rows], [row[2] for row in rows], CHOOSING_MEASURES)

    try:
        by_fold = list(map(without, range(FOLDS)))
    except CannotCalibrate:
        return None
    held_out = [by_fold[fold] for fold in folds]
    leads = [
        is_right(same, rank(p.drafts, same, None, chooser)[0].draft.answer, example.answers)
        - is_right(same, p.answer, example.answers)
        for p, example, chooser in zip(predictions, examples, held_out)
    ]
    by_group = np.bincount(groups_of(examples), leads)
    wins, losses = (by_group > 0).sum(), (by_group < 0).sum()
    return Learned(without(None), held_out) if wins and bdtr(losses, wins + losses, 0.5) < LUCK else None
