"""Progress with time left: a bar on a terminal, a log line now and then elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

logger = logging.getLogger(__name__)

SECONDS_BEFORE_BAR = 1
SECONDS_BETWEEN_LINES = 30

_showing = ContextVar("showing", default=False)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note="")`. Work that ends quickly, or is part of other work, shows nothing."""
    if _showing.get():
        yield lambda *_: None
        return
    token = _showing.set(True)
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, auto_refresh=False, speed_estimate_period=600)
    task = bar.add_task(label, total=total, completed=done)
    began = last_line = time.monotonic()
    advanced = 0

    def advance(count: int, note: str = "") -> None:
        nonlocal advanced, last_line
        advanced += count
        now = time.monotonic()
        status = f"{label} {done + advanced}/{total} {note}".strip()
        bar.update(task, advance=count, description=status)
        if console.is_terminal and now - began > SECONDS_BEFORE_BAR:
            bar.start()
            bar.refresh()
        elif advanced and now - last_line > SECONDS_BETWEEN_LINES:
            last_line = now
            left = (now - began) / advanced * (total - done - advanced)
            logger.info("%s, %s left", status, timedelta(seconds=round(left)))

    try:
        yield advance
    finally:
        _showing.reset(token)
        if bar.live.is_started:
            bar.stop()
