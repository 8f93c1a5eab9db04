"""Measures of doubt about one answer (Sun et al.; Malinin and Gales 2021).

An answer is one or more draws from categorical distributions: a text's tokens, or a single class.
To add a measure, write one function under `@measure`. It then appears in every prediction and evaluation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lora_ens.confidence import Array


@dataclass(frozen=True)
class Evidence:
    """What the members' distributions p_m say along one answer. In nats."""

    logprobs: Array  # [members, tokens] log p_m(token)
    entropies: Array  # [members, tokens] H(p_m)
    total_entropy: Array  # [tokens] H(mean p)
    cross_entropy: Array  # [tokens] mean H(p_m, p_n) over all ordered pairs
    votes: float = np.nan  # share of the samples that are this answer

    @classmethod
    def of_one_member(cls, logprobs: Array, entropy: Array) -> "Evidence":
        return cls(logprobs[None], entropy[None], entropy, entropy, votes=1.0)

    def of_member(self, member: int) -> "Evidence":
        return self.of_one_member(self.logprobs[member], self.entropies[member])

    @property
    def data_entropy(self) -> Array:
        return self.entropies.mean(axis=0)

    @property
    def answer_logprobs(self) -> Array:
        """log P_m(answer): [members]."""
        return self.logprobs.sum(axis=1)


class Measure(NamedTuple):
    compute: Callable[[Evidence], Array | float]  # one value a token, or one for the whole answer
    trust: int  # 1 where a higher value speaks for the answer, -1 where it speaks against it


MEASURES: dict[str, Measure] = {}


def measure(*, trust: int) -> Callable[[Callable], Callable]:
    def register(compute: Callable) -> Callable:
        MEASURES[compute.__name__] = Measure(compute, trust)
        return compute

    return register


def measure_all(evidence: Evidence) -> tuple[dict[str, float], dict[str, Array]]:
    """Every measure by answer, and those that have them by token. An answer takes its tokens' mean."""
    values = {name: np.asarray(entry.compute(evidence)) for name, entry in MEASURES.items()}
    by_answer = {name: float(value.mean()) for name, value in values.items()}
    return by_answer, {name: value for name, value in values.items() if value.ndim}


def _log_mean_exp(logprobs: Array) -> Array:
    """Over members, without leaving log space: a long answer's likelihood underflows."""
    return np.asarray(np.logaddexp.reduce(logprobs, axis=0) - np.log(len(logprobs)))


@measure(trust=1)
def likelihood(evidence: Evidence) -> float:
    return np.exp(evidence.answer_logprobs).mean()


@measure(trust=1)
def log_likelihood(evidence: Evidence) -> float:
    return float(_log_mean_exp(evidence.answer_logprobs))


@measure(trust=1)
def token_log_likelihood(evidence: Evidence) -> Array:
    return _log_mean_exp(evidence.logprobs)


@measure(trust=-1)
def disagreement(evidence: Evidence) -> float:
    """The paper's score: the spread of the members' likelihoods."""
    return np.exp(evidence.answer_logprobs).std()


@measure(trust=1)
def votes(evidence: Evidence) -> float:
    return evidence.votes


@measure(trust=-1)
def entropy(evidence: Evidence) -> Array:
    return evidence.total_entropy


@measure(trust=-1)
def peak_entropy(evidence: Evidence) -> float:
    """The entropy at the most doubtful token."""
    return evidence.total_entropy.max()


@measure(trust=-1)
def mutual_information(evidence: Evidence) -> Array:
    return (evidence.total_entropy - evidence.data_entropy).clip(min=0)


@measure(trust=-1)
def epkl(evidence: Evidence) -> Array:
    """Expected pairwise KL divergence: mean KL(p_m || p_n)."""
    return (evidence.cross_entropy - evidence.data_entropy).clip(min=0)


@measure(trust=-1)
def reverse_mutual_information(evidence: Evidence) -> Array:
    """mean KL(mean p || p_m)."""
    return (evidence.cross_entropy - evidence.total_entropy).clip(min=0)


@measure(trust=-1)
def answer_reverse_mutual_information(evidence: Evidence) -> float:
    """log mean P(answer) - mean log P(answer)."""
    return max(0.0, log_likelihood(evidence) - evidence.answer_logprobs.mean())
