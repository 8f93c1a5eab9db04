"""The apostrophe that stops a spreadsheet from running a CSV cell that begins like a formula."""

import re

_FORMULA = re.compile(r"'*+(?!\s*[-+]?[\d.,]*([eE][-+]?\d+)?\s*\Z)(\s*[-+=@]|[\t\r])")
_QUOTATION = re.compile(r"'[-+=@]+\w*'(?!\w)")  # as in: '-ing' ends which words?


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _QUOTATION.match(text) else text


def unguarded(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) and not _QUOTATION.match(text) else text
