"""The requests of OpenAI's API. A parameter that is not listed, or has another value, is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from lora_ens.server.schema import MAX_NEW_TOKENS, MAX_PROMPTS

Tokens = Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)]
Stop = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool = False


class NamedSchema(_Strict):
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    given: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema.model_validate({})


class Shared(_Strict):
    model: str
    max_tokens: Tokens | None = None
    temperature: float | None = Field(None, ge=0, le=2, description="Default: 0. Another voids confidence.")
    seed: int | None = Field(None, ge=0)
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    n: Literal[1] | None = None
    top_p: float | None = Field(None, ge=1, le=1)
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)


class ChatRequest(Shared):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: Tokens | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Literal[0] | None = None
    store: Literal[False] | None = None


class CompletionRequest(Shared):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_PROMPTS)]
    logprobs: Literal[0] | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
