"""From the members' drafts to the candidates for the ensemble's answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lora_ens.matching import Same
from lora_ens.prediction import Prediction


class Candidate(NamedTuple):
    draft: Prediction
    votes: float  # share of the drafts that are the same answer


def rank(drafts: Sequence[Prediction], same: Same, ties: np.random.Generator | None) -> list[Candidate]:
    """The distinct token sequences, the vote's winner first.

    Ties go at random where `ties` is given, as in the paper; otherwise to the answer whose writers were
    surest. Among spellings of one answer, the most common leads.
    """
    luck = ties.random(len(drafts)) if ties else None

    def standing(draft: Prediction) -> tuple[float, ...]:
        voters = [n for n, other in enumerate(drafts) if other is draft or same(other.answer, draft.answer)]
        sureness = np.logaddexp.reduce([drafts[n].measures["log_likelihood"] for n in voters])
        copies = sum(other.token_ids == draft.token_ids for other in drafts)
        return len(voters), sureness if luck is None else luck[voters[0]], not draft.cut_off, copies

    distinct = {tuple(draft.token_ids): draft for draft in drafts}.values()
    ranked = sorted(((standing(draft), draft) for draft in distinct), key=lambda pair: pair[0], reverse=True)
    return [Candidate(draft, votes / len(drafts)) for (votes, *_), draft in ranked]
