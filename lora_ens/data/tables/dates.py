"""Dates and times as people write them. A day that could be the month is refused."""

import re
from collections.abc import Sequence

import pandas as pd

from lora_ens.data.tables.sheet import Misread

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(\d{1,4})(?:st|nd|rd|th)?[-./ 年] ?(\d\d?|[^\W\d]{3,9})[-./, 月] ?(\d{1,4})日?"
_NAMED_DAY = r"([a-z]{3,9})\.?[- ](\d\d?)(?:st|nd|rd|th)?,?[- ](\d{2,4})"
_TIME = r"(?P<hour>\d\d?)(?P<rest>(?::\d\d){1,2}(?:[.,]\d+)?|(?= ?[ap]\.?m)) ?(?:(?P<half>[ap])\.?m\.?)?"
_ZONE = r" ?(?:z|utc|gmt)?(?P<zone>[-+]\d\d(?::?\d\d)?)?"
_DATE = re.compile(rf"(?:{_WEEKDAY}(?:{_DAY}|{_NAMED_DAY})(?:$|,? at |,? |T))?(?:{_TIME}{_ZONE})?", re.I)

_PLAIN = ["%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y"]
_ORDERS = {True: ["%d %m %Y", "%d %m %y"], False: ["%m %d %Y", "%m %d %y"], None: ["%y %m %d"]}
_YEAR_MAY_LEAD = re.compile(r"\s*\d\d-\d\d-\d\d\b")
ANY_DAY = "2000 1 1"  # for a time without a date
LAST_SHORT_YEAR = 2049  # 49 is 2049 and 50 is 1950, as in Windows


def _parts(text: str) -> tuple[str, str] | None:
    """The day's three fields, and the time as ISO 8601 has it."""
    if not (text.strip() and (found := _DATE.fullmatch(" ".join(text.split())))):
        return None
    day = " ".join(own if own.isdigit() else own[:3] for own in found.groups()[:6] if own)
    hour = int(found["hour"] or 0)
    if found["half"] and hour <= 12:
        hour = hour % 12 + 12 * (found["half"].lower() == "p")
    time = f"{hour:02}{(found['rest'] or ':00').replace(',', '.')}{found['zone'] or ''}"
    return (day or ANY_DAY, time) if day or hour < 24 else None


def looks_like_date(text: str) -> bool:
    return _parts(text) is not None


def _days(fields: pd.Series, formats: Sequence[str]) -> pd.Series:
    days = pd.Series(None, fields.index, object)
    for own in formats:
        read = pd.to_datetime(fields[days.isna()], format=own, errors="coerce").dropna()
        if "%y" in own:
            read = read.mask(read.dt.year > LAST_SHORT_YEAR, read - pd.DateOffset(years=100))
        days[read.index] = read.dt.strftime("%Y-%m-%dT")
    return days


def read_dates(texts: Sequence[str], day_first: bool | None) -> dict[str, pd.Timestamp]:
    if not texts:
        return {}
    parts = pd.DataFrame([_parts(text) or ("", "") for text in texts], columns=["day", "time"], dtype=object)
    orders: list[bool | None] = [day_first]
    if day_first is None:
        orders = [True, False, *[None] * all(map(_YEAR_MAY_LEAD.match, texts))]
    given = pd.Series([text.strip() for text in texts], dtype=object)
    tried = []
    for order in orders:
        stamps = (_days(parts.day, _PLAIN + _ORDERS[order]) + parts.time).where(parts.day != "", given)
        tried.append(pd.to_datetime(stamps, format="ISO8601", errors="coerce", utc=True))
    if not (whole := [own for own in tried if own.notna().all()]):
        text = texts[int(max(tried, key=pd.Series.count).isna().argmax())]
        raise Misread(text, "which cannot be read as a date like the others. Write dates as 2024-12-31.")
    for other in whole[1:]:
        if (differ := other != whole[0]).any():
            raise Misread(
                texts[int(differ.argmax())],
                "where the day could be the month or the year. Pass --day_first true or --day_first false, "
                "or write dates as 2024-12-31.",
            )
    return dict(zip(texts, whole[0]))
