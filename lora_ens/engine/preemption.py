"""Preemption: points in a long computation at which a server may run other work first, or call it off."""

from collections.abc import Callable
from contextvars import ContextVar

ON_PAUSE: ContextVar[Callable[[], None] | None] = ContextVar("on_pause", default=None)


def pause() -> None:
    if hook := ON_PAUSE.get():
        hook()
