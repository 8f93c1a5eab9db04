"""JSON answers, field by field."""

from collections.abc import Sequence

import numpy as np

from lora_ens.data.structure import by_name, parsed
from lora_ens.evaluation.metrics import auroc, ece
from lora_ens.evaluation.rows import Row
from lora_ens.evaluation.table import Cell, Table

ALL = "all fields"


def by_field(rows: Sequence[Row]) -> Table:
    given: dict[str, list[tuple[bool, float]]] = {ALL: []}  # whether each value is right, and its confidence
    wanted: dict[str, int] = {}
    for row in rows:
        gold, answer = by_name(parsed(row.golds[0])), by_name(parsed(row.chosen.answer))
        for name in (*gold, *[ALL] * len(gold)):
            wanted[name] = wanted.get(name, 0) + 1
        for name, value in answer.items():
            confidence = (row.chosen.fields or {}).get(name)
            for key in (ALL, name):
                given.setdefault(key, []).append(
                    (gold.get(name) == value, np.nan if confidence is None else confidence)
                )

    def line(name: str) -> list[Cell]:
        (right, sure), count = np.reshape(given.get(name, []), (-1, 2)).T, wanted.get(name, 0)
        shares = [right.sum() / max(1, own) for own in (len(right), count, (len(right) + count) / 2)]
        trust = (
            [auroc(sure, right), ece(sure, right)] if len(sure) and np.isfinite(sure).all() else [np.nan] * 2
        )
        return [name, count, *("n/a" if np.isnan(own) else f"{own:.3f}" for own in (*shares, *trust))]

    header = ["field", "values", "precision", "recall", "F1", "AUROC", "ECE"]
    note = "AUROC and ECE are of each given value's own confidence."
    return Table("By field", note, header, list(map(line, [ALL, *sorted({*given, *wanted} - {ALL})])))
