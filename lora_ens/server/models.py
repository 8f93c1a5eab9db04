"""The models that are served, and the one way to them that every route takes."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
from fastapi import HTTPException
from starlette.requests import Request as Connection

from lora_ens.boosting.catalogue import name_of
from lora_ens.boosting.regressor import UncertaintyBoostingRegressor as Regressor
from lora_ens.classifier.model import LoraEnsembleClassifier
from lora_ens.data import Example
from lora_ens.engine.backbone import sharing_backbones
from lora_ens.errors import LoraEnsError, listed
from lora_ens.server.batcher import Answers, Batcher, Model
from lora_ens.server.classifier import ServedClassifier
from lora_ens.server.monitoring import Monitor

Load = Callable[[str], Any]


async def _while_connected[T](work: Coroutine[Any, Any, T], client: Connection) -> T:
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


class Models:
    def __init__(
        self, paths: Mapping[str, str], load: Load, settings: dict[str, Any], max_queue: int
    ) -> None:
        self.paths, self.settings, self._load = paths, settings, sharing_backbones()(load)
        self.batcher = Batcher(max_queue)
        self.monitor = Monitor(lambda: self.batcher.held)
        self.loaded: dict[str, Model | Regressor] = {}
        for name in paths:
            self.load(name)

    def load(self, name: str) -> None:
        """A thread that has used torch keeps OpenMP workers, and idle ones slow the model's by a fifth."""
        with ThreadPoolExecutor(1) as thread:
            model = thread.submit(self._load, self.paths[name]).result()
        if isinstance(model, Regressor) and any(
            name_of(own.learner) == "audio" for own in model.committee_.stages
        ):
            raise LoraEnsError(f"{name} reads recordings by their paths, which a client must not choose.")
        self.monitor.restart(name)
        self.loaded[name] = ServedClassifier(model) if isinstance(model, LoraEnsembleClassifier) else model

    def name(self, wish: str | None) -> str:
        """Default: the first."""
        if wish and wish not in self.loaded:
            raise HTTPException(404, f"There is no ensemble {wish[:60]!r}; there is {listed(self.loaded)}.")
        return wish or next(iter(self.loaded))

    def for_prompts(self, name: str) -> Model:
        if isinstance(model := self.loaded[name], Regressor):
            raise LoraEnsError(f"{name} is a regressor. Send it rows, at /regress.")
        return model

    async def predict(
        self,
        name: str,
        model: Model,
        examples: Sequence[Example],
        settings: dict[str, Any],
        client: Connection,
    ) -> Answers:
        with self.monitor.latency.labels(name).time():
            predictions = await _while_connected(self.batcher.predict(model, examples, settings), client)
        self.monitor.add(name, (own.key for own in examples), predictions)
        return predictions

    async def regress(self, name: str, rows: list[dict[str, Any]], level: float) -> pd.DataFrame:
        if not isinstance(model := self.loaded[name], Regressor):
            raise LoraEnsError(f"{name} is no regressor. Send it prompts, at /predict.")
        with self.monitor.latency.labels(name).time(), self.batcher.holding(len(rows)):
            found = await asyncio.to_thread(model.assess, pd.DataFrame(rows), level)
        self.monitor.add(name, map(repr, rows), found.itertuples())
        return found
