"""Requests that wait together are answered together."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lora_ens.errors import LoraEnsError
from lora_ens.examples import Example, grouped
from lora_ens.language.ensemble import LoraEnsemble
from lora_ens.prediction import Prediction

# Clients that were answered together come back within moments of each other.
QUIET_SECONDS, MAX_WAITS = 0.005, 10
MAX_BATCH_PROMPTS = 256


class QueueFull(LoraEnsError):
    """The server has all the work that it may hold."""


@dataclass
class _Job:
    ensemble: LoraEnsemble  # as it was when the request came, whatever is reloaded later
    examples: Sequence[Example]
    settings: dict[str, Any]
    done: "asyncio.Future[list[Prediction]]"


class Batcher:
    """One thread runs the model. Everything else here runs on the event loop."""

    def __init__(self, max_queue: int) -> None:
        self.max_queue, self.held = max_queue, 0
        self._waiting: list[_Job] = []
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task | None = None

    async def predict(
        self, ensemble: LoraEnsemble, examples: Sequence[Example], settings: dict[str, Any]
    ) -> list[Prediction]:
        if self.held + len(examples) > self.max_queue:
            raise QueueFull(f"The server holds {self.held} prompts, and its limit is {self.max_queue}.")
        job = _Job(ensemble, examples, settings, asyncio.get_running_loop().create_future())
        self.held += len(examples)
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await asyncio.shield(job.done)

    async def _work(self) -> None:
        while self._waiting:
            for _ in range(MAX_WAITS):
                before = len(self._waiting)
                await asyncio.sleep(QUIET_SECONDS)
                if len(self._waiting) == before:
                    break
            jobs, prompts = [], 0
            for job in grouped(self._waiting, lambda job: (job.ensemble, repr(job.settings)))[0]:
                if prompts < MAX_BATCH_PROMPTS:
                    jobs.append(job)
                    prompts += len(job.examples)
            self._waiting = [job for job in self._waiting if not any(job is own for own in jobs)]
            outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, _answer, jobs)
            self.held -= prompts
            for job, outcome in zip(jobs, outcomes):
                if isinstance(outcome, Exception):
                    job.done.set_exception(outcome)
                else:
                    job.done.set_result(outcome)


def _answer(jobs: Sequence[_Job]) -> list[list[Prediction] | Exception]:
    """If the batch fails, each request is tried alone, so that a bad one fails no other."""
    try:
        examples = [example for job in jobs for example in job.examples]
        predictions = iter(jobs[0].ensemble.predict(examples, **jobs[0].settings))
    except Exception as error:
        return [error] if len(jobs) == 1 else [_answer([job])[0] for job in jobs]
    return [[next(predictions) for _ in job.examples] for job in jobs]
