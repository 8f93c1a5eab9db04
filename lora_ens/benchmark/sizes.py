"""What more members gain, and whether the vote or likelihood should choose. One run answers for all sizes."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from lora_ens import metrics
from lora_ens.config import Choice
from lora_ens.examples import Example
from lora_ens.language.ensemble import LoraEnsemble
from lora_ens.language.voting import rank
from lora_ens.matching import Same, is_right, matcher
from lora_ens.metrics import Estimate
from lora_ens.prediction import Prediction
from lora_ens.report.table import Cell, Table
from lora_ens.uncertainty import Array

SIZES = (1, 3, 5, 10)


def answer_of(p: Prediction, members: slice, choose: Choice, same: Same) -> tuple[str, float]:
    """The answer and likelihood that these members alone would have given."""
    scored = {tuple(own.token_ids): own.token_logprobs[members].sum(axis=1) for own in p.candidates}
    ranked = [entry.draft for entry in rank(p.drafts[members], same, None)]
    options = [(draft.answer, float(np.exp(scored[tuple(draft.token_ids)]).mean())) for draft in ranked]
    return options[0] if choose == "vote" else max(options, key=lambda option: option[1])


def compare(ensemble: LoraEnsemble, examples: Sequence[Example]) -> Table:
    predictions, same = ensemble.predict(examples, choose="likelihood"), matcher(ensemble.match)
    counts, total = metrics.resamples([example.group for example in examples]), len(ensemble.members)

    def measured(size: int, choose: Choice) -> Array:
        """Exact match and AURC, as the mean over disjoint sets of members."""
        values = []
        for start in range(0, total - size + 1, size):
            answers, scores = zip(
                *(answer_of(p, slice(start, start + size), choose, same) for p in predictions)
            )
            right = [is_right(same, answer, example.answers) for answer, example in zip(answers, examples)]
            values.append([metrics.mean(right, counts), metrics.aurc(scores, right, counts)])
        return np.mean(values, axis=0)

    def row(label: str, own: Array, base: Array) -> list[Cell]:
        return [
            label,
            f"{own[0, 0]:.3f}",
            Estimate.of((own - base)[0]),
            f"{own[1, 0]:.3f}",
            Estimate.of((own - base)[1]),
        ]

    single = measured(1, "vote")
    vote, likelihood = (measured(total, choose) for choose in get_args(Choice))
    rows = [row(str(size), measured(size, "vote"), single) for size in SIZES if size < total]
    rows += [row(str(total), vote, single), row(f"{total}, by likelihood", likelihood, vote)]
    note = (
        "Answers are ranked by likelihood. Differences are from one member; in the last row, from the vote."
    )
    header = ["members", "exact match", "difference", "AURC", "difference"]
    return Table(f"{len(examples):,} tuning questions", note, header, rows)
