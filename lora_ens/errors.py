"""The error that users are meant to read."""


class LoraEnsError(ValueError):
    """Bad input. The message says what was found, what was needed and what to do."""


class DataUnavailable(LoraEnsError):
    """A task's data is neither on disk nor within reach."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
