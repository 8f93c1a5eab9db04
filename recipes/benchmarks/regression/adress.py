"""The paper's experiment on ADReSS."""

import logging
from pathlib import Path

from lora_ens.errors import DataUnavailable
from lora_ens.evaluation.regression import summary
from lora_ens.evaluation.regression.outcomes import METHODS, Method, Split, gather, our_methods
from tasks import adress

logger = logging.getLogger("lora_ens.recipes")

PAPER = {
    "Disfluency": "5.71 ± 0.39",
    "Interventions": "6.41 ± 0.53",
    "Acoustic": "6.66 ± 0.30",
    Method.VANILLA: "5.17 ± 0.27",
    Method.UA: "5.05 ± 0.53",
    Method.UA_WEIGHTED: "4.96 ± 0.49",
}
LEARNERS = {
    "disfluency": "mlp",
    "interventions": "lstm",
    "acoustic": {"learner": "mlp", "components": 21, "dropout": 0.2},
}


def run(data: str | None, acoustic: str | None, seeds: int | None, folder: Path) -> Path:
    if data is None:
        raise DataUnavailable("ADReSS is given out by DementiaBank on application. Pass its folder as DATA=.")
    corpus, seeds = adress.load(Path(data), acoustic), seeds or 5

    def one(seed: int) -> dict:
        logger.info("Seed %d of %d.", seed + 1, seeds)
        split = Split(corpus.train, corpus.test, adress.TARGET, None, seed)
        return our_methods(split, corpus.modalities, METHODS, LEARNERS)

    results, note = gather(map(one, range(seeds))), f"The test set, under {seeds} seeds."
    tables = [
        summary.beside_paper("Table I", note, {"here": results}, PAPER),
        summary.authors_intervals("Table III", results),
        summary.scores("In standard definitions", note, results, Method.UNBOOSTED),
    ]
    figures = {
        "calibration": summary.calibration_figure({"Figure 1": results}),
        "entropy": summary.entropy_figure(results),
    }
    intro = f"MMSE of {len(corpus.test)} test subjects, learned from {len(corpus.train)}. {corpus.note}"
    return summary.publish(folder, "ADReSS", intro, tables, figures)
