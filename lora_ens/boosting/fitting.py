"""From a checked table to the fitted committee of one target."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from lora_ens.boosting import screening
from lora_ens.boosting.catalogue import reads_tables
from lora_ens.boosting.committee import Committee
from lora_ens.boosting.features import kind_of
from lora_ens.boosting.forecast import natural_bounds
from lora_ens.boosting.fusion import CAUTION, CAUTION_WITH_GROUPS, Rule
from lora_ens.boosting.learner import Codes, Learner, Targets
from lora_ens.boosting.residuals import fit_residuals
from lora_ens.boosting.stage import Boosting, Stage
from lora_ens.confidence import Array
from lora_ens.data import stream
from lora_ens.errors import LoraEnsError, listed

logger = logging.getLogger(__name__)

FEW_GROUPS = 50
MAX_SHARE, MAX_TIMES_USUAL = 0.02, 20  # a weight is cut to the larger: of the total; of the median


def without_identifiers(
    modalities: dict[str, list[int]], learners: Mapping[str, Learner], frame: pd.DataFrame
) -> dict[str, list[int]]:
    used = sorted({n for own in modalities.values() for n in own})
    if len(used) > 1:  # a copied row repeats its identifier
        frame = frame.iloc[np.unique(screening.row_ranks(frame.iloc[:, used], []), return_index=True)[1]]
    kept: dict[str, list[int]] = {}
    names: dict[int, Any] = {}
    for name, columns in modalities.items():
        found = {
            n: own.name
            for n, own in ((n, frame.iloc[:, n]) for n in columns if reads_tables(learners[name]))
            if screening.is_label(own) or screening.is_serial(own, len(columns) == 1)
        }
        kept[name] = [n for n in columns if n not in found]
        names |= found
    if not any(kept.values()):
        raise LoraEnsError(
            f"There is nothing to learn from: {listed(frame.columns)} only tell rows apart. "
            "If one holds text, give it the learner text_encoder."
        )
    if names:
        logger.warning(
            "Leaving out %s: values that hardly repeat only tell rows apart.", listed(names.values())
        )
    return {name: columns for name, columns in kept.items() if columns}


@dataclass(frozen=True)
class Plan:
    """What the targets of one fit share."""

    modalities: dict[str, list[int]]
    learners: Mapping[str, Learner]
    boosting: Boosting
    fusion: Rule
    seed: int

    def fit(
        self, frame: pd.DataFrame, name: str, y: Array, weights: Array, groups: Codes | None
    ) -> Committee:
        rows, weights = self._screened(frame, name, y, weights)
        frame, y = frame.iloc[rows], y[rows]
        codes = np.arange(len(y)) if groups is None else pd.factorize(groups[rows])[0]
        weights = weights.clip(max=max(MAX_SHARE * weights.sum(), MAX_TIMES_USUAL * np.median(weights)))
        weights = weights / weights.mean()
        centre = float(np.average(y, weights=weights))
        scale = float(
            np.sqrt(np.average((y - centre) ** 2, weights=weights)) if np.ptp(y) else abs(y[0]) or 1
        )
        targets = boosted = Targets((y - centre) / scale, weights, codes)
        on_residuals = self.boosting == "auto" and self.fusion == "learned"
        by = "none" if on_residuals else "uncertainty" if self.boosting == "auto" else self.boosting
        stages = []
        for modality, columns in self.modalities.items():
            learner, random = clone(self.learners[modality]), stream(self.seed, modality)
            options = {"with_shifts": reads_tables(learner), "alone": len(self.modalities) == 1}
            stages.append(Stage.fit(modality, columns, learner, frame, boosted, random, **options))
            boosted = targets._replace(weights=targets.weights * stages[-1].row_weights(by, targets.y))
        residuals = fit_residuals(stages, frame, targets, self.seed) if on_residuals else None
        if groups is not None and (count := codes.max() + 1) < FEW_GROUPS:
            logger.warning("With only %d groups, the intervals' coverage is approximate.", count)
        caution = CAUTION if groups is None else CAUTION_WITH_GROUPS
        return Committee(stages, self.fusion, targets, centre, scale, natural_bounds(y), residuals, caution)

    def _screened(self, frame: pd.DataFrame, name: str, y: Array, weights: Array) -> tuple[Codes, Array]:
        """The rows to learn from, and their weights."""
        used = sorted({n for own in self.modalities.values() for n in own})
        tabular = sorted(
            {n for m, own in self.modalities.items() if reads_tables(self.learners[m]) for n in own}
        )
        closed = used == tabular and all(kind_of(frame.iloc[:, n]) == "category" for n in used)
        given = np.flatnonzero(np.isfinite(y) & (weights > 0))
        kept, weights = screening.without_copies(frame.iloc[given, used], y[given], weights[given], closed)
        if len(kept) < len(given):
            logger.info("%d rows are copies of others, to whose weight they add.", len(given) - len(kept))
        rows = given[kept]
        wild = screening.wild_targets(y[rows], frame.iloc[rows, tabular])
        if wild.any():
            named = ", ".join(f"row {row + 1} ({y[row]:g})" for row in np.sort(rows[wild])[:10])
            logger.warning(
                "Leaving out %s%s: %s otherwise lies between %g and %g. Is that a typing error?",
                *(named, f" and {wild.sum() - 10} more" * bool(wild.sum() > 10), name or "the target"),
                *(y[rows[~wild]].min(), y[rows[~wild]].max()),
            )
        return rows[~wild], weights[~wild]
