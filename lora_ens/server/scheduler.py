"""Which batch computes: one at a time, and the one that has had the least time, so that short ones pass."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lora_ens.engine.preemption import ON_PAUSE

SLICE_SECONDS = 0.05  # the lead in time served at which a batch gives way
MEMORY_SECONDS = 2  # time served counts up to this
AGEING = 0.2  # of the time spent waiting, taken off the time served: the share that a long batch keeps


class Abandoned(Exception):
    """Every client of a batch has left."""


@dataclass(eq=False)
class Turn:
    is_abandoned: Callable[[], bool]
    served: float = 0  # lately
    total: float = 0
    since: float = field(default_factory=time.monotonic)  # when it last began to run or to wait

    def settle(self, rate: float) -> float:
        """Bring the time served up to date."""
        now = time.monotonic()
        self.total += max(0, rate) * (now - self.since)
        self.served, self.since = min(MEMORY_SECONDS, max(0, self.served + rate * (now - self.since))), now
        return self.served


class Scheduler:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: Turn | None = None
        self._waiting: list[Turn] = []

    @contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        """Within this, the calling thread computes only while it is its turn."""
        token = ON_PAUSE.set(lambda: self._pause(turn))
        with self._changed:
            self._waiting.append(turn)
            if self._running is None:
                self._hand_over()
            self._await(turn)
        try:
            yield
        finally:
            ON_PAUSE.reset(token)
            with self._changed:
                self._hand_over()

    def _pause(self, turn: Turn) -> None:
        with self._changed:
            served = turn.settle(1)
            if self._waiting and self._next().served + SLICE_SECONDS < served:
                self._hand_over()
                self._waiting.append(turn)
                self._await(turn)
        if turn.is_abandoned():
            raise Abandoned

    def _next(self) -> Turn:
        return min(self._waiting, key=lambda turn: turn.settle(-AGEING))

    def _hand_over(self) -> None:
        self._running = self._next() if self._waiting else None
        if self._running:
            self._waiting.remove(self._running)
        self._changed.notify_all()

    def _await(self, turn: Turn) -> None:
        self._changed.wait_for(lambda: self._running is turn)
