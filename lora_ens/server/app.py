"""The server's routes, and who may call them."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request as Connection

from lora_ens.classifier.model import LoraEnsembleClassifier
from lora_ens.data import read_examples
from lora_ens.engine.backbone import sharing_backbones
from lora_ens.ensemble.model import LoraEnsemble
from lora_ens.errors import LoraEnsError, listed
from lora_ens.server.batcher import Answers, Batcher, Model, QueueFull
from lora_ens.server.classifier import ServedClassifier
from lora_ens.server.schema import Answer, Reply, Request, Served

_BEARER = Depends(HTTPBearer(auto_error=False))
_OF_A_LABEL: dict[str, Any] = {"cut_off": False, "excerpt": None, "no_answer": None, "span": None}

Load = Callable[[str], LoraEnsemble | LoraEnsembleClassifier]


def _in_passing_thread(load: Load, path: str) -> Model:
    """A thread that has used torch keeps OpenMP workers, and idle ones slow the model's thread by a fifth."""
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(load, path).result()
    return model if isinstance(model, LoraEnsemble) else ServedClassifier(model)


async def _while_connected(work: Coroutine[Any, Any, Answers], client: Connection) -> Answers:
    """Once the body has been read, all that a client can still send is its leaving."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(client.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HTTPException(499, "The client has left.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def create_app(
    paths: Mapping[str, str],
    load: Load,
    settings: dict[str, Any],
    key: str | None,
    host: str,
    max_body_bytes: int,
    max_queue: int,
) -> FastAPI:
    served_from = partial(_in_passing_thread, sharing_backbones()(load))
    ensembles = {name: served_from(path) for name, path in paths.items()}
    batcher, reloading = Batcher(max_queue), asyncio.Lock()

    async def authorise(given: HTTPAuthorizationCredentials | None = _BEARER) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), str(key).encode())):
            raise HTTPException(
                401, "Send the key as 'Authorization: Bearer KEY'.", {"WWW-Authenticate": "Bearer"}
            )

    def named(name: str) -> Model:
        if name not in ensembles:
            raise HTTPException(404, f"There is no ensemble {name[:60]!r}; there is {listed(ensembles)}.")
        return ensembles[name]

    def described(name: str) -> Served:
        ensemble = ensembles[name]
        threshold = None if (why_not := ensemble.why_no_abstention(**settings)) else ensemble.threshold
        return Served(
            name=name,
            members=len(ensemble.members),
            why_no_confidence=ensemble.why_no_confidence(**settings),
            why_no_abstention=why_not,
            max_error=threshold.max_error if threshold else None,
        )

    routes = APIRouter(dependencies=[Depends(authorise)] if key else [])

    @routes.post("/predict")
    async def predict(request: Request, client: Connection) -> Reply:
        """Answer prompts, in order."""
        ensemble = named(request.ensemble or next(iter(ensembles)))
        examples = read_examples(request.model_dump()["prompts"], labelled=False)
        own = settings | request.model_dump(include={"choices", "max_new_tokens"}, exclude_none=True)
        whys = {
            "why_no_confidence": ensemble.why_no_confidence(**own),
            "why_no_abstention": ensemble.why_no_abstention(**own),
        }
        predictions = await _while_connected(batcher.predict(ensemble, examples, own), client)
        answers = [
            Answer.model_validate(_OF_A_LABEL | p.summary() | {"samples": p.samples}) for p in predictions
        ]
        return Reply(predictions=answers, **whys)

    @routes.get("/ensembles")
    async def served() -> list[Served]:
        return list(map(described, ensembles))

    @routes.post("/ensembles/{name}/reload")
    async def reload(name: str) -> Served:
        """Read it from its folder again. Until that succeeds, the one in memory goes on answering."""
        named(name)
        async with reloading:
            ensembles[name] = await asyncio.to_thread(served_from, paths[name])
        return described(name)

    app = FastAPI(title="lora-ens", redoc_url=None)
    app.include_router(routes)

    @app.get("/health")
    async def health() -> dict[str, int]:
        return {"queued": batcher.held}

    app.add_exception_handler(LoraEnsError, _refusal)
    app.add_exception_handler(RequestValidationError, _malformed)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    if not key:  # or a web page could reach the server through a name that it points at loopback
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", "[::1]", host])
    return app


def _refusal(_: Any, error: Exception) -> JSONResponse:
    if isinstance(error, QueueFull):
        return JSONResponse({"detail": str(error)}, 429, {"Retry-After": "1"})
    return JSONResponse({"detail": str(error)}, 422)


def _malformed(_: Any, error: Any) -> JSONResponse:
    """FastAPI's own reply quotes the input, which may be large, or not be valid in JSON."""
    first = error.errors()[0]
    place = ascii(".".join(map(str, first["loc"])))[:100]
    return JSONResponse({"detail": f"{place}: {first['msg']}"}, 422)
