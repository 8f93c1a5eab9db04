"""The error that users are meant to read."""

from collections.abc import Iterable

MAX_LISTED = 12


class LoraEnsError(ValueError):
    """Bad input. The message says what was found, what was needed and what to do."""


class DataUnavailable(LoraEnsError):
    """A task's data is neither on disk nor within reach."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def listed(names: Iterable[object], last: str = "and") -> str:
    """Names for a message: 'a', 'b' and 'c'. A long list is cut short."""
    shown = [repr(name)[:60] for name in names]
    if len(shown) > MAX_LISTED:
        shown[MAX_LISTED - 1 :] = [f"{len(shown) - MAX_LISTED + 1} more"]
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else "".join(shown) or "none"
