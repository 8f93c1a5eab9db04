"""Answer metrics as a module of Hugging Face's `evaluate`. It needs no network."""

from typing import Any

import datasets
import evaluate
import numpy as np

from lora_ens.data.matching import Match, is_right, matcher, squad_f1


def _as_list(golds: Any) -> Any:
    """Arrow would take a string for a list of letters."""
    return [golds] if isinstance(golds, str) else golds


def _f1(answer: str, gold: str) -> float:
    return squad_f1(answer, gold) if gold else float(not answer.strip())


class AnswerMetrics(evaluate.Metric):
    """`AnswerMetrics().compute(predictions=["Ada"], references=[["Ada", "Lovelace"]], match="squad")`"""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Exact match under a `match` rule, and SQuAD's word F1, against the best gold.",
            citation="Rajpurkar et al. 2016, SQuAD: 100,000+ Questions for Machine Comprehension of Text",
            inputs_description="predictions: answers. references: one gold answer or several for each.",
            features=datasets.Features({"predictions": text, "references": datasets.List(text)}),
        )

    def add(self, *, prediction: Any = None, reference: Any = None, **others: Any) -> None:
        """Add one prediction."""
        super().add(prediction=prediction, reference=_as_list(reference), **others)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **others: Any) -> None:
        """Add several predictions."""
        lists = None if references is None else list(map(_as_list, references))
        super().add_batch(predictions=predictions, references=lists, **others)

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
            "f1": [max(_f1(answer, gold) for gold in golds) for answer, golds in pairs],
        }
        return {name: float(np.mean(values)) for name, values in scores.items()} if average else scores
