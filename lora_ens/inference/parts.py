"""The measures of one part of an answer, such as a field or a sentence."""

from collections.abc import Callable

import numpy as np

from lora_ens.data.spans import Span
from lora_ens.data.tokenization.template import Encoder
from lora_ens.inference.prediction import Prediction


def part_measures(p: Prediction, encoder: Encoder) -> Callable[[Span, int], dict[str, float]]:
    """A function of the part's characters, and of how many tokens after them count too."""
    ends = np.array([len(encoder.text(tuple(p.token_ids[: n + 1]))) for n in range(len(p.token_ids))])

    def measures(span: Span, after: int) -> dict[str, float]:
        own = slice(ends.searchsorted(span[0], "right"), ends.searchsorted(span[1]) + 1 + after)
        logs = p.token_measures["token_log_likelihood"][own]
        return {
            "likelihood": float(np.exp(logs.sum())),
            "log_likelihood": float(logs.sum()),
            "logit": float(logs.sum() - np.log(-np.expm1(min(logs.sum(), -1e-6)))),  # tells 0.99 from 0.9999
            "token_log_likelihood": float(logs.mean()),
            "peak_entropy": float(p.token_measures["entropy"][own].max()),
            "answer_likelihood": p.likelihood,
        }

    return measures
