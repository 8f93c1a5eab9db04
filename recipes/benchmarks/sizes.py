"""What more members gain, and which rule should choose among them. One run answers for all sizes."""

from collections.abc import Sequence

import numpy as np

from lora_ens import LoraEnsemble, Prediction
from lora_ens.confidence import Array
from lora_ens.data.examples import Example
from lora_ens.data.matching import is_right, matcher
from lora_ens.evaluation import metrics
from lora_ens.evaluation.metrics import Estimate
from lora_ens.evaluation.table import Cell, Table
from lora_ens.settings import Choice

SIZES = (1, 3, 5, 10)


def answer_of(
    ensemble: LoraEnsemble, p: Prediction, members: slice, choose: Choice | None
) -> tuple[str, float]:
    """The answer and likelihood that these members alone would have given."""
    scored = {tuple(own.token_ids): own.token_logprobs[members].sum(axis=1) for own in p.candidates}
    ranked = ensemble.ranked(p.drafts[members], choose=choose)
    options = [(draft.answer, float(np.exp(scored[tuple(draft.token_ids)]).mean())) for draft in ranked]
    return max(options, key=lambda option: option[1]) if choose == "likelihood" else options[0]


def compare(ensemble: LoraEnsemble, examples: Sequence[Example], reranked: bool) -> Table:
    predictions, same = ensemble.predict(examples, choose="likelihood"), matcher(ensemble.match)
    counts, total = metrics.resamples([example.group for example in examples]), len(ensemble.members)

    def measured(size: int, choose: Choice | None) -> Array:
        """Exact match and AURC, as the mean over disjoint sets of members."""
        values = []
        for start in range(0, total - size + 1, size):
            answers, scores = zip(
                *(answer_of(ensemble, p, slice(start, start + size), choose) for p in predictions)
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
    sizes = [size for size in SIZES if size < total] + [total]
    votes = {size: measured(size, "vote") for size in sizes}
    rows = [row(str(size), own, single) for size, own in votes.items()]
    rows.append(row(f"{total}, by likelihood", measured(total, "likelihood"), votes[total]))
    if reranked:
        rows += [row(f"{size}, learned", measured(size, None), votes[size]) for size in sizes[1:]]
    note = "Answers are ranked by likelihood. A vote is compared with one member, another rule with the vote."
    header = ["members", "exact match", "difference", "AURC", "difference"]
    return Table(f"{len(examples):,} tuning questions", note, header, rows)
