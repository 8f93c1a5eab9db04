"""Numbers as people write them. A decimal mark that is in doubt is refused."""

import re
from collections.abc import Iterable

from lora_ens.tables.sheet import Misread

_DIGITS = r"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+)(?:[{1}]\d*)?|[{1}]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = {"point": re.compile(_DIGITS.format(",", ".")), "comma": re.compile(_DIGITS.format(".", ","))}
_GROUPING = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_TIDY = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")  # as accountants write it
_TRUTHS = {"true": "1", "false": "0"}


def _tidy(text: str) -> str:
    text = text.translate(_TIDY).strip("$€£¥% ")
    return _NEGATIVE.sub(r"-\1\2", text) if text.endswith((")", "-")) else _TRUTHS.get(text.lower(), text)


class Numbers:
    """A column's distinct texts, read under each decimal mark."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.tidy = {text: _tidy(text) for text in texts}
        self.readings = {
            mark: {
                text: float(own.translate(_GROUPING[mark]))
                for text, own in self.tidy.items()
                if pattern.fullmatch(own)
            }
            for mark, pattern in _NUMBER.items()
        }
        self.marks = [mark for mark, own in self.readings.items() if len(own) == len(self.tidy)]

    def __contains__(self, text: str) -> bool:
        return any(text in own for own in self.readings.values())

    def read(self, chosen: str | None, shown: str | None) -> dict[str, float]:
        """`chosen` is the user's decimal mark; `shown`, the one that the rest of the file uses."""
        marks = [mark for mark in self.marks if chosen in (None, mark)]
        if not marks:
            best = self.readings[chosen] if chosen else max(self.readings.values(), key=len)
            text = next(text for text in self.tidy if text not in best)
            raise Misread(text, "which is not a number like the others. Correct it, or pass --categories.")
        point, comma = self.readings.values()
        if len(marks) > 1 and not shown and point != comma:
            text = next(text for text in point if point[text] != comma[text])
            raise Misread(text, "and its decimal mark is in doubt. Pass --decimal point or --decimal comma.")
        return self.readings[shown if shown and shown in marks else marks[0]]
