"""The record returned for each prompt."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lora_ens.confidence import Array
from lora_ens.confidence.measures import Evidence, measure_all
from lora_ens.inference.extractive.passage import echo, support

TEXT_MEASURES = {"support": 1, "echo": -1, "length": -1}  # each with its `Measure.trust`


@dataclass(frozen=True, eq=False)
class Prediction:
    """An answer, with the reasons to trust or doubt it.

    Attributes:
        answer: The chosen answer, or the one given to `score`.
        confidence: The probability that it is right. None unless a calibration applies.
        cut_off: Whether it ran into `max_new_tokens` or the backbone's last position before it ended.
        tokens: Its tokens as text, the end marker included unless it was cut off.
        token_ids: The same tokens as the backbone numbers them.
        token_logprobs: [members, tokens] log-probabilities under the raw members.
        measures: Every measure, for the whole answer.
        token_measures: Those that have one value a token.
        drafts: What each member wrote, judged by that member alone. Empty after `score`.
        abstain: Whether to pass the prompt to a person. None unless a threshold applies.
        choices: With fixed choices, the probability of each.
        excerpt: Where the context was too long, the start and end of the characters that were read.
        candidates: The written answers that every member scored: all of them under choose="likelihood".
    """

    answer: str
    confidence: float | None
    cut_off: bool
    tokens: list[str] = field(repr=False)
    token_ids: list[int] = field(repr=False)
    token_logprobs: Array = field(repr=False)
    measures: dict[str, float] = field(repr=False)
    token_measures: dict[str, Array] = field(repr=False)
    drafts: list["Prediction"] = field(repr=False, default_factory=list)
    abstain: bool | None = None
    choices: dict[str, float] | None = field(repr=False, default=None)
    excerpt: tuple[int, int] | None = None
    candidates: list["Prediction"] = field(repr=False, default_factory=list)

    @classmethod
    def from_evidence(
        cls,
        tokens: list[str],
        token_ids: list[int],
        cut_off: bool,
        evidence: Evidence,
        answer: str,
        context: str = "",
        prompt: str = "",
    ) -> "Prediction":
        measures, by_token = measure_all(evidence)
        values = support(context, prompt, answer), echo(prompt, answer), math.log(evidence.logprobs.shape[1])
        measures |= zip(TEXT_MEASURES, values)
        return cls(answer, None, cut_off, tokens, token_ids, evidence.logprobs, measures, by_token)

    def as_dict(self) -> dict[str, Any]:
        """As JSON's types."""
        return vars(self) | {
            "token_logprobs": self.token_logprobs.tolist(),
            "token_measures": {name: values.tolist() for name, values in self.token_measures.items()},
            "drafts": [draft.as_dict() for draft in self.drafts],
            "candidates": [own.as_dict() for own in self.candidates],
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Prediction":
        nested: dict[str, Any] = {
            "token_logprobs": np.array(record["token_logprobs"]),
            "token_measures": {name: np.array(values) for name, values in record["token_measures"].items()},
            "drafts": [cls.from_dict(draft) for draft in record["drafts"]],
            "candidates": [cls.from_dict(own) for own in record["candidates"]],
            "excerpt": record["excerpt"] and tuple(record["excerpt"]),
        }
        return cls(**record | nested)

    def summary(self) -> dict[str, Any]:
        """What the command and the server give for an answer."""
        votes = self.measures["votes"]
        return {
            **{
                name: getattr(self, name)
                for name in ("answer", "confidence", "abstain", "likelihood", "disagreement")
            },
            "votes": None if np.isnan(votes) else votes,
            **{name: getattr(self, name) for name in ("cut_off", "excerpt", "choices")},
        }

    @property
    def is_whole(self) -> bool:
        """Neither a fragment nor empty. Any other answer is wrong, as no gold answer is either."""
        return not self.cut_off and bool(self.answer.strip())

    @property
    def token_probabilities(self) -> list[tuple[str, float]]:
        """Each token with its mean probability under the members."""
        return list(zip(self.tokens, np.exp(self.token_measures["token_log_likelihood"]).tolist()))

    @property
    def likelihood(self) -> float:
        """The mean over members of the probability of the whole answer."""
        return self.measures["likelihood"]

    @property
    def disagreement(self) -> float:
        """The standard deviation of those probabilities."""
        return self.measures["disagreement"]

    @property
    def samples(self) -> list[str]:
        """One answer a member."""
        return [draft.answer for draft in self.drafts]
