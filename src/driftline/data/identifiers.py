"""Telling identifiers and free text from data. A model would repeat them, so they are left out."""

import re
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

_ID_WORDS = {"id", "ids", "uuid", "guid", "ssn", "iban", "mrn", "phone", "telephone", "email", "passport"}
_NAMING_WORDS = {"name", "surname", "firstname", "lastname", "username", "address", "comment", "comments", "notes"}
_NUMBERING_WORDS = {"no", "nr", "number", "key", "index", "code", "serial", "account"}
_TIME_WORDS = {"time", "timestamp", "date", "epoch", "year", "day", "t", "ts", "at"}
_CONTACT = r"[^@\s]+@[^@\s]+\.\w+|https?://.*|[0-9a-fA-F-]{32,}"
_FEW = 20


def _words(name: object) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))] or [""]


def _named_as_identifier(name: object) -> bool:
    words = _words(name)
    return words[-1] in _ID_WORDS or words[0] == "id" or (words[0] in _ID_WORDS and words[-1] in _NUMBERING_WORDS)


def numbers_identify(name: object, values: npt.NDArray[np.float64]) -> bool:
    """For a column of whole numbers."""
    some = values[:100_000]
    distinct = len(np.unique(some))
    if _named_as_identifier(name) and (distinct > _FEW or distinct == len(some) > 3):
        return True
    if distinct < len(some) or len(values) < 50 or _TIME_WORDS & set(_words(name)):
        return False
    low, high = values.min(), values.max()
    counts_rows = high - low < 1.05 * len(values)
    long_codes = low >= 1e7 and len(f"{low:.0f}") == len(f"{high:.0f}") >= 9
    return bool(counts_rows or long_codes or _words(name)[-1] in _NUMBERING_WORDS)


def reason_to_omit(name: object, counts: "pd.Series[Any]") -> str | None:
    """For a column of text, given how often each value occurs."""
    distinct, rows, single = len(counts), int(counts.sum()), int((counts == 1).sum())
    texts = counts.index[:1000].astype(str)
    wordy = np.mean(texts.str.count(" ")) >= 4
    mostly_single = single > max(3, rows / 4) and (distinct > _FEW or single > 0.75 * rows)
    if wordy and (distinct > 5 * _FEW or mostly_single or single > distinct / 2):
        return "free text"
    personal = _words(name)[-1] in _NAMING_WORDS and distinct > max(_FEW, rows / 50)
    contact = np.mean(texts.str.fullmatch(_CONTACT)) > 0.5
    return (
        "an identifier"
        if mostly_single or personal or contact or (_named_as_identifier(name) and distinct > _FEW)
        else None
    )
