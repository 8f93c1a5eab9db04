"""The record returned for each prompt."""

from dataclasses import dataclass, field

from lora_ens.uncertainty import Array, Evidence, measure_all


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
        measures: Every measure of `lora_ens.uncertainty`, for the whole answer.
        token_measures: Those that have one value a token.
        drafts: What each member wrote, judged by that member alone. Empty after `score`.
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

    @classmethod
    def from_evidence(
        cls, answer: str, tokens: list[str], token_ids: list[int], cut_off: bool, evidence: Evidence
    ) -> "Prediction":
        return cls(answer, None, cut_off, tokens, token_ids, evidence.logprobs, *measure_all(evidence))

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
