"""What more members gain, and which rule should choose among them. One run answers for all sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import manifest_of
from benchmarks.evaluation import task_of
from lora_ens import LoraEnsemble, Prediction
from lora_ens.cli.arguments import run
from lora_ens.confidence import Array
from lora_ens.data import Example, is_right, matcher
from lora_ens.evaluation import metrics
from lora_ens.evaluation.table import Table, paired_cells, print_tables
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

    single = measured(1, "vote")
    sizes = [size for size in SIZES if size < total] + [total]
    votes = {size: measured(size, "vote") for size in sizes}
    rows = [[str(size), *paired_cells(own, single)] for size, own in votes.items()]
    rows.append([f"{total}, by likelihood", *paired_cells(measured(total, "likelihood"), votes[total])])
    if reranked:
        rows += [[f"{size}, learned", *paired_cells(measured(size, None), votes[size])] for size in sizes[1:]]
    note = "Answers are ranked by likelihood. A vote is compared with one member, another rule with the vote."
    header = ["members", "exact match", "difference", "AURC", "difference"]
    return Table(f"{len(examples):,} tuning questions", note, header, rows)


@dataclass(frozen=True)
class SizeRun:
    """What to compare.

    Args:
        ensemble: One that train.py made.
        limit: Questions of its task's tuning part.
        data: Where the task's files are now, if they have moved.
    """

    ensemble: str
    limit: int = 1000
    data: str | None = None


def main(plan: SizeRun) -> None:
    """Show the gain from 1, 3, 5 and 10 members, and compare the vote with the likeliest answer.

    A reranker chooses among the members' own answers here, without runners-up.
    """
    _, task = task_of(Path(plan.ensemble), data=plan.data)
    ensemble, saved = LoraEnsemble.from_pretrained(plan.ensemble), manifest_of(Path(plan.ensemble))
    reranked = not ensemble.why_no_confidence() and saved["calibration"]["conditions"]["choose"] == "learned"
    print_tables([compare(ensemble, task.tuning[: plan.limit], reranked)])


if __name__ == "__main__":
    run(main)
