"""Requests that wait together are answered together."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lora_ens.classifier.records import Assessment
from lora_ens.data import Example, grouped
from lora_ens.ensemble.model import LoraEnsemble
from lora_ens.errors import LoraEnsError
from lora_ens.inference.prediction import Prediction
from lora_ens.server.classifier import ServedClassifier
from lora_ens.server.scheduler import SLICE_SECONDS, Abandoned, Scheduler, Turn

# Clients that were answered together come back within moments of each other.
QUIET_SECONDS, MAX_WAITS = 0.005, 10
MAX_BATCH_PROMPTS = 256
MAX_BATCHES = 4  # under way at once, of small requests and of large ones: each holds its own cache
# A request past any of these is large, and shares no batch with small ones.
SMALL_SCORINGS, SMALL_CHARACTERS, SMALL_NEW_TOKENS = 256, 20_000, 256
SMALL_PROMPTS = 16

Model = LoraEnsemble | ServedClassifier
Answers = Sequence[Prediction | Assessment]


class QueueFull(LoraEnsError):
    """The server has all the work that it may hold."""


@dataclass(eq=False)
class _Job:
    ensemble: Model  # as it was when the request came, whatever is reloaded later
    examples: Sequence[Example]
    settings: dict[str, Any]
    done: "asyncio.Future[Answers]"

    @cached_property
    def is_large(self) -> bool:
        return (
            len(self.examples) > SMALL_PROMPTS
            or len(self.examples) * len(self.settings.get("choices") or ()) > SMALL_SCORINGS
            or sum(len(part) for own in self.examples for part in own.key) > SMALL_CHARACTERS
            or (self.settings.get("max_new_tokens") or 0) > SMALL_NEW_TOKENS
        )


class Batcher:
    """Each batch runs the model in a thread of its own. Everything else here runs on the event loop."""

    def __init__(self, max_queue: int) -> None:
        self.max_queue, self.held = max_queue, 0
        self._waiting: list[_Job] = []
        self._scheduler = Scheduler()
        self._running: dict[asyncio.Task, tuple[Turn, bool]] = {}  # with whether its requests are large
        self._worker: asyncio.Task | None = None

    async def predict(
        self, ensemble: Model, examples: Sequence[Example], settings: dict[str, Any]
    ) -> Answers:
        """If it is cancelled, its work stops, unless another request shares the batch."""
        job = _Job(ensemble, examples, settings, asyncio.get_running_loop().create_future())
        with self.holding(len(examples)):
            self._waiting.append(job)
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            try:
                return await job.done
            finally:
                if job in self._waiting:
                    self._waiting.remove(job)

    async def in_turn[T](self, job: Callable[..., T], *arguments: Any) -> T:
        """For other work with a model. A tokenizer has state, so it must not run beside a batch."""

        def run() -> T:
            with self._scheduler.taking(Turn(lambda: False)):
                return job(*arguments)

        return await asyncio.to_thread(run)

    @contextmanager
    def holding(self, prompts: int) -> Iterator[None]:
        if self.held + prompts > self.max_queue:
            raise QueueFull(f"The server holds {self.held} prompts, and its limit is {self.max_queue}.")
        self.held += prompts
        try:
            yield
        finally:
            self.held -= prompts

    async def _work(self) -> None:
        while self._waiting:
            for _ in range(MAX_WAITS):
                before = len(self._waiting)
                await asyncio.sleep(QUIET_SECONDS)
                if len(self._waiting) == before:
                    break
            if jobs := self._next_batch():
                self._start(jobs)

    def _next_batch(self) -> list[_Job]:
        """None while a batch has only just begun: it may end at once, and more requests may come."""
        if any(turn.total < SLICE_SECONDS for turn, _ in self._running.values()):
            return []
        under_way = Counter(is_large for _, is_large in self._running.values())
        ready = [job for job in self._waiting if under_way[job.is_large] < MAX_BATCHES]
        jobs, prompts = [], 0
        for job in next(
            iter(grouped(ready, lambda job: (job.ensemble, repr(job.settings), job.is_large))), ()
        ):
            if prompts < MAX_BATCH_PROMPTS:
                jobs.append(job)
                prompts += len(job.examples)
        return jobs

    def _start(self, jobs: list[_Job]) -> None:
        self._waiting = [job for job in self._waiting if job not in jobs]
        turn = Turn(lambda: all(job.done.cancelled() for job in jobs))
        task = asyncio.create_task(self._run(jobs, turn))
        self._running[task] = turn, jobs[0].is_large
        task.add_done_callback(self._running.pop)

    async def _run(self, jobs: list[_Job], turn: Turn) -> None:
        # The thread ends with its batch: an idle one would keep OpenMP workers, which slow the others.
        thread = ThreadPoolExecutor(1)
        answering = thread.submit(self._compute, jobs, turn)
        thread.shutdown(wait=False)
        for job, outcome in zip(jobs, await asyncio.wrap_future(answering)):
            if job.done.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.done.set_exception(outcome)
            else:
                job.done.set_result(outcome)

    def _compute(self, jobs: list[_Job], turn: Turn) -> list[Answers | Exception]:
        with self._scheduler.taking(turn):
            return _answer(jobs)


def _answer(jobs: Sequence[_Job]) -> list[Answers | Exception]:
    """If the batch fails, each request is tried alone, so that a bad one fails no other."""
    try:
        examples = [example for job in jobs for example in job.examples]
        predictions: Iterator[Any] = iter(jobs[0].ensemble.predict(examples, **jobs[0].settings))
    except Exception as error:
        alone = len(jobs) == 1 or isinstance(error, Abandoned)
        return [error] * len(jobs) if alone else [_answer([job])[0] for job in jobs]
    return [[next(predictions) for _ in job.examples] for job in jobs]
