"""The server's own routes, and who may call them."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request as Connection

from lora_ens.boosting.regressor import UncertaintyBoostingRegressor as Regressor
from lora_ens.data import read_examples
from lora_ens.errors import LoraEnsError
from lora_ens.server import openai
from lora_ens.server.batcher import QueueFull
from lora_ens.server.models import Load, Models
from lora_ens.server.schema import Answer, Health, Reply, Request, Rows, Served

_BEARER = Depends(HTTPBearer(auto_error=False))
_OF_A_LABEL: dict[str, Any] = {
    "cut_off": False,
    **dict.fromkeys(["excerpt", "no_answer", "span", "fields", "sentences"]),
}


def _described(models: Models, name: str) -> Served:
    if isinstance(model := models.loaded[name], Regressor):
        why, count = "It is a regressor, and gives intervals.", len(model.committee_.stages)
        return Served(name=name, members=count, why_no_confidence=why, why_no_abstention=why, max_error=None)
    threshold = None if (why_not := model.why_no_abstention(**models.settings)) else model.threshold
    return Served(
        name=name,
        members=len(model.members),
        why_no_confidence=model.why_no_confidence(**models.settings),
        why_no_abstention=why_not,
        max_error=threshold.max_error if threshold else None,
    )


def _add_routes(routes: APIRouter, models: Models) -> None:
    reloading = asyncio.Lock()

    @routes.post("/predict")
    async def predict(request: Request, client: Connection) -> Reply:
        """Answer prompts, in order."""
        model = models.for_prompts(name := models.name(request.ensemble))
        examples = read_examples(request.model_dump()["prompts"], labelled=False)
        own = models.settings | request.model_dump(include={"choices", "max_new_tokens"}, exclude_none=True)
        whys = {
            "why_no_confidence": model.why_no_confidence(**own),
            "why_no_abstention": model.why_no_abstention(**own),
        }
        found = await models.predict(name, model, examples, own, client)
        answers = [Answer.model_validate(_OF_A_LABEL | p.summary() | {"samples": p.samples}) for p in found]
        return Reply(predictions=answers, **whys)

    @routes.post("/regress")
    async def regress(request: Rows) -> dict[str, list[dict[str, Any]]]:
        """A regressor's prediction and interval for each row."""
        found = await models.regress(models.name(request.ensemble), request.rows, request.level)
        return {"predictions": found.astype(object).where(found.notna(), None).to_dict("records")}

    @routes.get("/ensembles")
    async def served() -> list[Served]:
        return [_described(models, name) for name in models.loaded]

    @routes.post("/ensembles/{name}/reload")
    async def reload(name: str) -> Served:
        """Read it from its folder again. Until that succeeds, the one in memory goes on answering."""
        async with reloading:
            await asyncio.to_thread(models.load, models.name(name))
        return _described(models, name)

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(models.monitor.registry), media_type=CONTENT_TYPE_LATEST)


def create_app(
    paths: Mapping[str, str],
    load: Load,
    settings: dict[str, Any],
    key: str | None,
    host: str,
    max_body_bytes: int,
    max_queue: int,
) -> FastAPI:
    async def authorise(given: HTTPAuthorizationCredentials | None = _BEARER) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), str(key).encode())):
            raise HTTPException(
                401, "Send the key as 'Authorization: Bearer KEY'.", {"WWW-Authenticate": "Bearer"}
            )

    models, app = Models(paths, load, settings, max_queue), FastAPI(title="lora-ens", redoc_url=None)
    routes = APIRouter(dependencies=[Depends(authorise)] if key else [])
    _add_routes(routes, models)
    openai.add_routes(routes, models)
    app.include_router(routes)

    @app.get("/health")
    async def health() -> Health:
        drifted = any(own.drifted for own in models.monitor.drifts.values())
        return Health(queued=models.batcher.held, drifted=drifted)

    for kind in (LoraEnsError, RequestValidationError, AnyHTTPException):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    if not key:  # or a web page could reach the server through a name that it points at loopback
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", "[::1]", host])
    return app


def _refusal(client: Connection, error: Exception) -> JSONResponse:
    status, message, headers, parameter = 422, str(error), None, None
    if isinstance(error, AnyHTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, QueueFull):
        status, headers = 429, {"Retry-After": "1"}
    elif isinstance(error, RequestValidationError):
        # FastAPI's own reply quotes the input, which may be large, or not be valid in JSON.
        first = error.errors()[0]
        place = [ascii(str(own))[1:-1][:40] for own in first["loc"]]
        message, parameter = f"{'.'.join(place)[:100]!r}: {first['msg']}", place[:2][-1]
    if not client.url.path.startswith(f"{openai.PREFIX}/"):
        return JSONResponse({"detail": message}, status, headers)
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}.get(status)
    body = {"message": message, "type": "invalid_request_error", "param": parameter, "code": code}
    return JSONResponse({"error": body}, 400 if status == 422 else status, headers)
