"""Does the abstention threshold keep its promise on stored predictions?"""

from collections.abc import Sequence

import numpy as np

from lora_ens.confidence.abstention import Outcomes, lowest_safe_score
from lora_ens.data import stream
from lora_ens.evaluation.rows import Row
from lora_ens.evaluation.table import Cell, Table

ERROR_RATES = (0.05, 0.2, 0.3)
PROBABILITY = 0.9


def check(rows: Sequence[Row], splits: int) -> Table:
    """Each split sets a threshold on half of the passages."""
    scores = np.array([row.chosen.confidence or 0 for row in rows])
    right = np.array([row.chosen.right for row in rows], float)
    names, groups = np.unique([row.group for row in rows], return_inverse=True)
    halves = [stream("guarantee", n).permutation(len(names))[groups] < len(names) / 2 for n in range(splits)]
    table: list[list[Cell]] = []
    for rate in ERROR_RATES:
        found = [
            lowest_safe_score(Outcomes(scores, right, groups).only(half), rate, PROBABILITY)
            for half in halves
        ]
        accepted = np.array([scores >= (np.inf if value is None else value) for value in found])
        others = accepted & ~np.array(halves)
        failures = [np.mean(own @ (1 - right) > rate * own.sum(axis=1)) for own in (accepted, others)]
        shares = [np.mean(accepted.any(axis=1)), *failures, others.sum() / (~np.array(halves)).sum()]
        table.append([f"{rate:g}", *(f"{share:.1%}" for share in shares)])
    return Table(
        f"Abstention over {splits} splits of {len(rows):,} questions",
        f"The promise may fail in {1 - PROBABILITY:.0%} of splits. Failures on the other half alone also "
        "count that half's own sampling noise.",
        ["max_error", "threshold found", "fails on all questions", "fails on the other half", "answered"],
        table,
    )
