"""Recognising dates, and the steps in which they come."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from driftline.data.columns import Date, Name
from driftline.errors import InputError

_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"),
    *("%d %B %Y", "%B %d, %Y"),
)
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_FORMS = (
    *_DAYS,
    *(f"{day} {clock}" for day, clock in product(_DAYS, _CLOCKS)),
    *(f"%Y-%m-%dT{clock}{zone}" for clock, zone in product(_CLOCKS[:3], ("", "Z"))),
    *("%Y-%m", "%b %Y", "%B %Y", *_CLOCKS),
)
_MOST_TRIED = 20_000


def date_form(name: Name, texts: "pd.Index[Any]") -> str | None:
    """The one form in which most of these distinct texts are dates, if there is one."""
    probes = [text for text in texts[:: max(1, len(texts) // 4)] if any(map(str.isdigit, text)) and len(text) <= 40]
    forms = [form for form in _FORMS if any(_parses(text, form) for text in probes)]
    if any(text[4:5] == "-" and text[7:8] == "-" for text in probes):
        forms.append("ISO8601")
    some = texts[:: -(-len(texts) // _MOST_TRIED)]
    read = {form: pd.to_datetime(some, format=form, errors="coerce", utc=True) for form in forms}
    counts = {form: len(stamps.dropna()) for form, stamps in read.items()}
    best = [form for form in forms if counts[form] == max(counts.values()) and 2 * counts[form] >= len(some)]
    for other in best[1:]:
        if not read[other].equals(read[best[0]]):
            raise InputError(
                f'column "{name}": "{some[read[other] != read[best[0]]][0]}" could have the day or the month '
                f'first; give its kind as "date:{best[0]}" or "date:{other}" (--kind, or kinds= in Python)'
            )
    return best[0] if best else None


def _parses(text: str, form: str) -> bool:
    # Most forms fail on their separators alone, which spares compiling them.
    if all((mark in text) == (mark in form) for mark in "/:,"):
        with suppress(ValueError):
            return bool(datetime.strptime(text, form))
    return False


def date_column(name: Name, cells: "pd.Series[Any]", form: str | None) -> Date:
    column = Date(name, str(cells.dtype), form=form)
    stamps = column.moments(cells.dropna())
    days, months = stamps.astype("datetime64[D]"), stamps.astype("datetime64[M]")
    unit, counts = ("M", months.astype(np.int64)) if (stamps == months).all() else ("D", days.astype(np.int64))
    origin, tick = int(counts.min()), int(np.gcd.reduce((stamps - days).astype(np.int64)))
    return replace(column, unit=unit, origin=origin, step=int(np.gcd.reduce(counts - origin)) or 1, tick=tick)
