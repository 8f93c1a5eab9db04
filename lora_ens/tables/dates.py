"""Dates as people write them. A day that could be the month is refused."""

import re
import warnings
from collections.abc import Sequence

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from lora_ens.tables.sheet import Misread

_DATE = re.compile(
    r"(\d{1,4}[-./ ](\d{1,2}|[a-z]{3,9})[-./ ]|[a-z]{3,9} \d{1,2},? )\d{1,4}([ T]\d\d?:.*)?", re.IGNORECASE
)


def looks_like_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text.strip()))


def _formats(sample: str, day_first: bool | None) -> list[str]:
    orders = () if re.match(r"\d{4}\D", sample) else (False, True) if day_first is None else (day_first,)
    with warnings.catch_warnings(action="ignore"):
        formats = [own for first in orders if (own := guess_datetime_format(sample, dayfirst=first))]
    return formats + [own.replace("%B", "%b") for own in formats] or ["ISO8601"]  # May is long and short


def read_dates(texts: Sequence[str], day_first: bool | None) -> dict[str, pd.Timestamp]:
    if not texts:
        return {}
    tidy = pd.Series([text.strip() for text in texts], dtype=object)
    tried = [
        pd.to_datetime(tidy, format=own, errors="coerce", utc=True) for own in _formats(tidy[0], day_first)
    ]
    if not (whole := [own for own in tried if own.notna().all()]):
        text = texts[int(max(tried, key=pd.Series.count).isna().argmax())]
        raise Misread(text, "which cannot be read as a date like the others. Write dates as 2024-12-31.")
    if not all(whole[0].equals(own) for own in whole):
        raise Misread(
            texts[0], "where the day could be the month. Pass --day_first true or --day_first false."
        )
    return dict(zip(texts, whole[0]))
