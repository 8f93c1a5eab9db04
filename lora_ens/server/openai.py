"""OpenAI's API. Each choice has our confidence under extra keys."""

import json
import math
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from starlette.requests import Request as Connection

from lora_ens.data import Example, read_examples
from lora_ens.ensemble.model import LoraEnsemble
from lora_ens.errors import LoraEnsError
from lora_ens.inference.prediction import Prediction
from lora_ens.server.models import Models
from lora_ens.server.openai_schema import ChatRequest, CompletionRequest, Shared
from lora_ens.settings import as_list

PREFIX = "/v1"
EXTRA = ("confidence", "abstain", "novelty", "unfamiliar", "no_answer", "fields", "sentences")
Json = dict[str, Any]


class Written(NamedTuple):
    text: str
    tokens: list[tuple[str, float]]  # each with its log-probability
    ending: Json  # why it ended, and how far to trust it

    @classmethod
    def of(cls, p: Any, stops: list[str]) -> "Written":
        summary = p.summary()
        extra = {name: summary.get(name) for name in EXTRA}
        text = p.answer if isinstance(p.answer, str) else json.dumps(p.answer)
        tokens, reason = [(text, math.log(max(p.likelihood, 1e-300)))], "stop"  # a label is one token
        if isinstance(p, Prediction) and not p.choices:
            logs, reason = (
                p.token_measures["token_log_likelihood"].tolist(),
                "length" if p.cut_off else "stop",
            )
            tokens = list(zip(p.tokens, logs))[: None if p.cut_off else -1] if text else []
        if (end := min((text.find(own) for own in stops if own in text), default=None)) is None:
            return cls(text, tokens, extra | {"finish_reason": reason})
        starts = accumulate(
            (len(own) for own, _ in tokens), initial=len(text) - sum(len(own) for own, _ in tokens)
        )
        # Confidence was that of the whole answer.
        extra |= {
            "confidence": None,
            "abstain": extra["unfamiliar"] or None,
            "fields": None,
            "sentences": None,
        }
        return cls(
            text[:end],
            [own for own, start in zip(tokens, starts) if start < end],
            extra | {"finish_reason": "stop"},
        )


def _envelope(kind: str, name: str) -> Json:
    prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": name,
    }


def _streamed(request: Shared, envelope: Json, choices: Iterable[Json], usage: Json) -> StreamingResponse:
    """Members vote on whole answers, so nothing can be sent before the answer is complete."""

    def events() -> Iterator[str]:
        yield from (json.dumps(envelope | {"choices": [own]}) for own in choices)
        if request.stream_options and request.stream_options.include_usage:
            yield json.dumps(envelope | {"choices": [], "usage": usage})
        yield "[DONE]"

    return StreamingResponse((f"data: {own}\n\n" for own in events()), media_type="text/event-stream")


async def _answer(
    models: Models,
    request: Shared,
    examples: list[Example],
    client: Connection,
    most: int | None,
    schema: Any = None,
) -> tuple[list[Written], Json]:
    """With the usage."""
    model = models.for_prompts(name := models.name(request.model))
    wishes = {"max_new_tokens": most, "temperature": request.temperature, "seed": request.seed}
    settings = models.settings | {key: own for key, own in wishes.items() if own is not None}
    if not isinstance(model, LoraEnsemble):
        if schema is not None or request.temperature:
            raise LoraEnsError(
                f"{name} is a classifier, which takes neither response_format nor temperature."
            )
        settings = models.settings
    if isinstance(model, LoraEnsemble) and schema is not None and model.schema is None:
        settings |= {"schema": schema}
    found = await models.predict(name, model, examples, settings, client)
    # An answer under the schema from training has a confidence, so it is kept if it fits the request's too.
    if isinstance(model, LoraEnsemble) and None not in (schema, model.schema):
        fits = await models.batcher.in_turn(model.follows, found[0].answer, schema)
        if not fits:
            found = await models.predict(name, model, examples, settings | {"schema": schema}, client)
    written = [Written.of(p, as_list(request.stop)) for p in found]
    asked = await models.batcher.in_turn(model.prompt_tokens, examples)
    given = sum(len(own.tokens) for own in written)
    return written, {"prompt_tokens": asked, "completion_tokens": given, "total_tokens": asked + given}


def add_routes(routes: APIRouter, models: Models) -> None:
    started = int(time.time())

    @routes.get(f"{PREFIX}/models/{{name}}")
    async def described(name: str) -> Json:
        return {"id": models.name(name), "object": "model", "created": started, "owned_by": "lora-ens"}

    @routes.get(f"{PREFIX}/models")
    async def listing() -> Json:
        return {"object": "list", "data": [await described(name) for name in models.loaded]}

    @routes.post(f"{PREFIX}/chat/completions")
    async def chat(request: ChatRequest, client: Connection) -> Any:
        if request.messages[-1].get("role") != "user":
            raise LoraEnsError("The last message must be the user's.")
        examples, form = read_examples([request.messages], labelled=False), request.response_format
        schema = form.json_schema.given if form and form.type != "text" else None
        most = request.max_completion_tokens or request.max_tokens
        [own], usage = await _answer(models, request, examples, client, most, schema)
        tokens = [
            {"token": t, "logprob": log, "bytes": list(t.encode()), "top_logprobs": []}
            for t, log in own.tokens
        ]
        start = {"index": 0, "logprobs": {"content": tokens, "refusal": None} if request.logprobs else None}
        message = {"role": "assistant", "content": own.text, "refusal": None}
        if request.stream:
            parts = start | {"delta": message, "finish_reason": None}, {"index": 0, "delta": {}} | own.ending
            return _streamed(request, _envelope("chat.completion.chunk", request.model), parts, usage)
        choices = [start | {"message": message} | own.ending]
        return _envelope("chat.completion", request.model) | {"choices": choices, "usage": usage}

    @routes.post(f"{PREFIX}/completions")
    async def complete(request: CompletionRequest, client: Connection) -> Any:
        examples = read_examples(as_list(request.prompt), labelled=False)
        written, usage = await _answer(models, request, examples, client, request.max_tokens)
        envelope, choices = _envelope("text_completion", request.model), []
        for index, own in enumerate(written):
            tokens, logs = [token for token, _ in own.tokens], [log for _, log in own.tokens]
            offsets = list(accumulate(map(len, tokens), initial=0))[:-1]
            logprobs = {
                "tokens": tokens,
                "token_logprobs": logs,
                "text_offset": offsets,
                "top_logprobs": None,
            }
            choices.append(
                {"index": index, "text": own.text, "logprobs": None if request.logprobs is None else logprobs}
                | own.ending
            )
        return (
            _streamed(request, envelope, choices, usage)
            if request.stream
            else envelope | {"choices": choices, "usage": usage}
        )
