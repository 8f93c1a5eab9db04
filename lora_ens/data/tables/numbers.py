"""Numbers as people write them. A decimal mark or a unit that is in doubt is refused."""

import re
import unicodedata
from collections.abc import Iterable

from lora_ens.data.tables.sheet import Misread

# Thousands come in threes or, in India, in twos before the last three.
_WHOLE = r"\d+|[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+|[1-9]\d?(?:[{0}]\d\d)+[{0}]\d{{3}}"
_DIGITS = r"[-+]?(?:(?:" + _WHOLE + r")(?:[{1}]\d*)?|[{1}]\d+)(?:[eE][-+]?\d+)?"
_NUMBER = {"point": re.compile(_DIGITS.format(",", ".")), "comma": re.compile(_DIGITS.format(".", ","))}
_GROUPING = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_TIDY = str.maketrans("\u2212\u2013\u2019", "--'")
_UNIT = re.compile(r" ?(%|[A-Z]{0,2}[$¢£¥฿\u20a0-\u20c0]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|zł|Kč|kr\.?) ?")
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")  # as accountants write it
_TRUTHS = {"true": "1", "false": "0"}


def _tidy(text: str) -> tuple[str, str]:
    """The number, and its unit."""
    if text.isascii() and text.removeprefix("-")[:1].isdigit() and text[-1].isdigit():
        return text, ""
    if not text.isascii():  # wide digits, and spaces that do not break; 10² is not 102
        text = re.sub(r"[\s\uff01-\uffe6]", lambda found: unicodedata.normalize("NFKC", found[0]), text)
        text = text.translate(_TIDY)
    before, unit, after = parts if len(parts := _UNIT.split(text.strip())) == 3 else (text.strip(), "", "")
    if before[-1:].isdigit() and after[:1].isdigit():
        return text, ""
    text = re.sub(r"^([-+]) ", r"\1", before + after)
    text = _NEGATIVE.sub(r"-\1\2", text) if text.endswith((")", "-")) else _TRUTHS.get(text.lower(), text)
    return text, unit


class Numbers:
    """A column's distinct texts, read under each decimal mark. A percentage is read without its sign."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.tidy = {text: _tidy(text) for text in texts}
        self.readings = {
            mark: {
                text: float(own.translate(_GROUPING[mark]))
                for text, (own, _) in self.tidy.items()
                if pattern.fullmatch(own)
            }
            for mark, pattern in _NUMBER.items()
        }
        self.marks = [mark for mark, own in self.readings.items() if len(own) == len(self.tidy)]
        self.unit = next((unit for _, unit in self.tidy.values() if unit), "")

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
        numbers = self.readings[shown if shown and shown in marks else marks[0]]
        for text, (_, unit) in self.tidy.items() if self.unit else ():
            if unit != self.unit and (unit or self.unit == "%") and numbers[text]:
                raise Misread(text, f"where other rows are in {self.unit}. Give the column one unit.")
        return numbers
