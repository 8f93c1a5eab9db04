"""The record returned for each prompt."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lora_ens.confidence import Array
from lora_ens.confidence.measures import Evidence, measure_all
from lora_ens.inference.extractive.passage import echo, support

TEXT_MEASURES = {"support": 1, "echo": -1, "length": -1}  # each with its `Measure.trust`
SEMANTIC_ENTROPY = "semantic_entropy"  # only under match="semantic"
# Only an ensemble that has learned them gives these measures.
DISTANCE = "distance"  # of the input from the training data
ANSWER_LOGIT, ANSWERABLE = "answer_logit", "answerable"  # that there is an answer: raw, and calibrated
SHARE, LOG_SHARE = "reranker_share", "log_reranker_share"  # the answer's, among all that were found

_NESTED = ("drafts", "candidates", "runners_up")


@dataclass(frozen=True)
class Field:
    """One field of a JSON answer. Its value is None if the answer lacks it."""

    value: Any
    confidence: float | None  # that this is right, a missing value too
    measures: dict[str, float] = field(repr=False)


@dataclass(frozen=True)
class Sentence:
    """One sentence of a long answer, with the space after it."""

    text: str
    confidence: float | None  # that a right answer says so too
    measures: dict[str, float] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Prediction:
    """An answer, with the reasons to trust or doubt it.

    Attributes:
        answer: The chosen answer, or the one given to `score`.
        confidence: The probability that it is right, a "no answer" too. None unless a calibration applies.
        cut_off: Whether it ran into `max_new_tokens` or the backbone's last position before it ended.
        tokens: Its tokens as text, the end marker included unless it was cut off.
        token_ids: The same tokens as the backbone numbers them.
        token_logprobs: [members, tokens] log-probabilities under the raw members.
        measures: Every measure, for the whole answer.
        token_measures: Those that have one value a token.
        drafts: What each member wrote, judged by that member alone. Empty after `score`.
        abstain: Whether to pass the prompt to a person. None unless a threshold applies or it is unfamiliar.
        choices: With fixed choices, the probability of each.
        excerpt: Where the context was too long, the start and end of the part that gave the answer.
        candidates: The written answers that every member scored: all of them under choose="likelihood".
        novelty: The share of calibration inputs that lay nearer to the training data. None if not learned.
        unfamiliar: Whether the input is past the range in which confidence was checked.
        no_answer: Whether the context does not answer the prompt. `answer` is then empty, and the tokens
            and measures are those of the best answer that was found. None if not learned.
        span: The start and end of the answer in the context, where answers come from contexts.
        fields: Where answers are JSON objects, each field by name.
        runners_up: The further answers from a context among which a reranker chose.
        cues: Of a draft or a runner-up, what a reranker reads from the context.
        sentences: Those of a free answer, if it has several.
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
    novelty: float | None = None
    unfamiliar: bool | None = None
    no_answer: bool | None = None
    span: tuple[int, int] | None = None
    fields: dict[str, Field] | None = field(repr=False, default=None)
    sentences: list[Sentence] | None = field(repr=False, default=None)
    runners_up: list["Prediction"] = field(repr=False, default_factory=list)
    cues: dict[str, float] = field(repr=False, default_factory=dict)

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
            **{name: [own.as_dict() for own in getattr(self, name)] for name in _NESTED},
            "fields": None if self.fields is None else {name: vars(own) for name, own in self.fields.items()},
            "sentences": [vars(own) for own in self.sentences or ()] or None,
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Prediction":
        nested: dict[str, Any] = {
            "token_logprobs": np.array(record["token_logprobs"]),
            "token_measures": {name: np.array(values) for name, values in record["token_measures"].items()},
            **{name: [cls.from_dict(own) for own in record.get(name, ())] for name in _NESTED},
            "fields": record.get("fields") and {name: Field(**own) for name, own in record["fields"].items()},
            "sentences": record.get("sentences") and [Sentence(**own) for own in record["sentences"]],
            **{name: record.get(name) and tuple(record[name]) for name in ("excerpt", "span")},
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
            **{name: getattr(self, name) for name in ("novelty", "unfamiliar", "no_answer", "span")},
            "fields": self.fields
            and {
                name: {"value": own.value, "confidence": own.confidence} for name, own in self.fields.items()
            },
            "sentences": self.sentences
            and [{"text": own.text, "confidence": own.confidence} for own in self.sentences],
        }

    @property
    def is_whole(self) -> bool:
        """Neither a fragment nor, unless it says that there is no answer, empty. Any other is wrong."""
        return not self.cut_off and bool(self.answer.strip() or self.no_answer)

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
