"""From the members' drafts to the candidates for the ensemble's answer."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from lora_ens.confidence.calibration import CannotCalibrate, Measured
from lora_ens.data import Example, Same, is_right
from lora_ens.data.splitting import folds_of, groups_of
from lora_ens.inference.calibration import are_extracts
from lora_ens.inference.extractive.reranking import Reranker
from lora_ens.inference.prediction import LOG_SHARE, SHARE, Prediction

LUCK = 0.025  # a reranker is kept if its lead over the vote is less likely than this by chance
FOLDS = 5


class Candidate(NamedTuple):
    draft: Prediction
    votes: float  # share of the drafts that are the same answer
    log_likelihood: float  # of their mean likelihood, each under the member that wrote it
    log_share: float | None = None  # of a reranker's probability

    @property
    def measures(self) -> Measured:
        own = {"votes": self.votes, "log_likelihood": self.log_likelihood}
        own["likelihood"] = float(np.exp(self.log_likelihood))
        return self.draft.measures | self.draft.cues | own if self.draft.is_whole else None

    @property
    def shares(self) -> dict[str, float]:
        """As measures of the answer that it becomes."""
        return {} if self.log_share is None else {SHARE: math.exp(self.log_share), LOG_SHARE: self.log_share}


def rank(
    drafts: Sequence[Prediction],
    same: Same,
    ties: np.random.Generator | None = None,
    reranker: Reranker | None = None,
    runners_up: Sequence[Prediction] = (),
) -> list[Candidate]:
    """The distinct token sequences, the winner first: that of the vote, or the one the reranker rates best.

    Ties go at random where `ties` is given, as in the paper; otherwise to the answer whose writers were
    surest. Among spellings of one answer, the most common leads. Runners-up have no votes.
    """
    luck = ties.random(len(drafts)) if ties else None

    def standing(draft: Prediction) -> tuple[tuple[float, ...], Candidate]:
        voters = [n for n, other in enumerate(drafts) if other is draft or same(other.answer, draft.answer)]
        sureness = float(np.logaddexp.reduce([drafts[n].measures["log_likelihood"] for n in voters]))
        copies = sum(other.token_ids == draft.token_ids for other in drafts)
        key = len(voters), sureness if luck is None else luck[voters[0]], not draft.cut_off, copies
        return key, Candidate(draft, len(voters) / len(drafts), float(sureness - np.log(len(voters))))

    distinct = {tuple(draft.token_ids): draft for draft in drafts}.values()
    ranked = [own for _, own in sorted(map(standing, distinct), key=lambda pair: pair[0], reverse=True)]
    for own in runners_up:
        if not any(same(other.draft.answer, own.answer) for other in ranked):
            ranked.append(Candidate(own, 0.0, own.measures["log_likelihood"]))
    if not (reranker and reranker.weights):
        return ranked
    shares = reranker.log_shares([own.measures for own in ranked])
    best = ranked[int(shares.argmax())].draft
    wins = np.array([own.draft is best or same(own.draft.answer, best.answer) for own in ranked])
    share = float(np.logaddexp.reduce(shares[wins]))
    winners = [own._replace(log_share=share) for own in compress(ranked, wins)]
    return [*winners, *compress(ranked, ~wins)]


def pick(p: Prediction, same: Same, reranker: Reranker) -> Candidate:
    return rank(p.drafts, same, None, reranker, p.runners_up)[0]


class Learned(NamedTuple):
    reranker: Reranker
    held_out: list[Reranker]  # for each example, a reranker that did not see its group


def fit_reranker(
    predictions: Sequence[Prediction], examples: Sequence[Example], same: Same
) -> Learned | None:
    """A rule for choosing among drafts that are taken from the context, if it clearly beats the vote."""
    if not are_extracts(predictions):
        return None
    folds = folds_of(examples, FOLDS).tolist()
    rated = [
        [
            (own.measures, is_right(same, own.draft.answer, example.answers))
            for own in rank(p.drafts, same, runners_up=p.runners_up)
        ]
        for p, example in zip(predictions, examples)
    ]

    def without(left_out: int | None) -> Reranker:
        return Reranker.of_pairs([own for own, fold in zip(rated, folds) if fold != left_out])

    try:
        by_fold = list(map(without, range(FOLDS)))
    except CannotCalibrate:
        return None
    held_out = [by_fold[fold] for fold in folds]
    leads = [
        is_right(same, pick(p, same, reranker).draft.answer, example.answers)
        - is_right(same, p.answer, example.answers)
        for p, example, reranker in zip(predictions, examples, held_out)
    ]
    by_group = np.bincount(groups_of(examples), leads)
    wins, losses = (by_group > 0).sum(), (by_group < 0).sum()
    return Learned(without(None), held_out) if wins and bdtr(losses, wins + losses, 0.5) < LUCK else None
