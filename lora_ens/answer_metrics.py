"""Answer metrics as a module of Hugging Face's `evaluate`. It needs no network."""

from typing import Any

import datasets
import evaluate
import numpy as np

from lora_ens.matching import Match, is_right, matcher, squad_f1


class AnswerMetrics(evaluate.Metric):
    """`AnswerMetrics().compute(predictions=["Ada"], references=[["Ada", "Lovelace"]], match="squad")`"""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Exact match under a `match` rule, and SQuAD's word F1, against the best gold.",
            citation="Rajpurkar et al. 2016, SQuAD: 100,000+ Questions for Machine Comprehension of Text",
            inputs_description="predictions: answers. references: a list of gold answers for each.",
            features=datasets.Features({"predictions": text, "references": datasets.List(text)}),
        )

    def _compute(
        self,
        predictions: list[str],
        references: list[list[str]],
        match: Match = "exact",
        average: bool = True,
    ) -> dict[str, Any]:
        same, pairs = matcher(match), list(zip(predictions, references))
        scores: dict[str, list] = {
            "exact_match": [is_right(same, answer, golds) for answer, golds in pairs],
            "f1": [max(squad_f1(answer, gold) for gold in golds) for answer, golds in pairs],
        }
        return {name: float(np.mean(values)) for name, values in scores.items()} if average else scores
