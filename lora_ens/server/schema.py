"""The server's requests and replies, which also make its OpenAPI description."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lora_ens.settings import MAX_CHOICES

MAX_PROMPTS, MAX_NEW_TOKENS = 256, 4096
MAX_SCORINGS = 16_384  # prompts times choices

Label = str | bool | int | float


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str
    context: str = ""


class Request(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"prompts": ["I was charged twice."]}]}
    )

    prompts: list[str | Question] = Field(min_length=1, max_length=MAX_PROMPTS)
    ensemble: str | None = Field(None, description="Its name. Default: the first that is served.")
    choices: list[str] | None = Field(None, max_length=MAX_CHOICES, description="The only answers allowed.")
    max_new_tokens: int | None = Field(None, ge=1, le=MAX_NEW_TOKENS)

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if len(self.prompts) * len(self.choices or ()) > MAX_SCORINGS:
            raise ValueError(f"prompts times choices must be at most {MAX_SCORINGS:,}")
        return self


class Answer(BaseModel):
    answer: Label | list[Label] = Field(description="Text or, from a classifier, a label or a list of them.")
    confidence: float | None = Field(description="The probability that it is right, if calibrated.")
    abstain: bool | None = Field(
        description="Whether to pass it to a person: below a threshold, or unfamiliar."
    )
    likelihood: float
    disagreement: float
    votes: float
    cut_off: bool
    excerpt: tuple[int, int] | None = Field(description="The part of a long context that gave the answer.")
    choices: dict[str, float] | None
    novelty: float | None = Field(description="The share of calibration inputs nearer to the training data.")
    unfamiliar: bool | None = Field(description="Whether it is past the range where confidence was checked.")
    no_answer: bool | None = Field(description="Whether the context does not answer the prompt.")
    span: tuple[int, int] | None = Field(description="The answer's characters in the context.")
    fields: dict[str, dict[str, Any]] | None = Field(
        description="Of a JSON answer: each value and confidence."
    )
    sentences: list[dict[str, Any]] | None = Field(description="Of a long answer: each text and confidence.")
    samples: list[Label | list[Label]] = Field(description="Each member's own answer.")


class Reply(BaseModel):
    predictions: list[Answer]
    why_no_confidence: str | None = Field(description="Why confidence is null for this request.")
    why_no_abstention: str | None = Field(description="Why abstain is null for this request.")


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_PROMPTS, description="By column name.")
    ensemble: str | None = Field(None, description="Its name. Default: the first that is served.")
    level: float = Field(0.9, description="The probability that an interval holds the target.")


class Health(BaseModel):
    queued: int
    drifted: bool = Field(description="Whether any model's recent prompts are unlike its calibration data.")


class Served(BaseModel):
    name: str
    members: int
    why_no_confidence: str | None
    why_no_abstention: str | None
    max_error: float | None = Field(description="The guarantee, if it is in force.")
