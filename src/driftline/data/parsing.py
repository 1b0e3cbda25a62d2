"""From the text of a file's cells to columns of numbers or of text."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from driftline.errors import InputError

_EMPTY_TEXT = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"]
EMPTY_NUMBERS = [*_EMPTY_TEXT, "na", "NAN", "None", "none", "-", "--", "–", "—", "?", "."]
_UNITS = r"[$€£¥]\s*|\s*[$€£¥%]$"
_GROUPED = r"^[+-]?[1-9]\d{0,2}([ '’\x{a0}\x{202f}]\d{3})+([.,]\d*)?$"
_MOST_CODES = 12

Lines = npt.NDArray[np.int64]


def _number_pattern(decimal: str, thousands: str) -> str:
    return rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def typed_frame(columns: dict[str, pa.ChunkedArray], lines: Lines, is_text: Callable[[str], bool]) -> pd.DataFrame:
    """Each column as numbers, if it holds them and is not to stay text. The index is the row in the file."""
    numeric = {name: _numeric_text(name, cells, lines) for name, cells in columns.items() if not is_text(name)}
    written = {name: cells for name, cells in numeric.items() if cells is not None}
    has_commas = any(_any(pc.match_substring(cells, ",")) for cells in written.values())
    marks = {name: _decimal_marks(cells) if has_commas else {"."} for name, cells in written.items()}
    shown = set().union(*marks.values())
    typed = {
        name: _numbers(name, written[name], marks[name], shown, lines) if name in written else _text(cells)
        for name, cells in columns.items()
    }
    return pd.DataFrame(typed).set_axis(lines)


def _any(flags: pa.ChunkedArray) -> bool:
    return bool(pc.any(flags).as_py())


def _without(cells: pa.ChunkedArray, empty: list[str]) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(cells, pa.array(empty)), None, cells)


def _text(cells: pa.ChunkedArray) -> "pd.Series[Any]":
    # Among other codes of two capitals, NA is Namibia or North America.
    codes = (
        pc.all(pc.match_substring_regex(cells[:10_000], "^([A-Z]{2})?$")).as_py() and len(cells[:10_000].unique()) > 2
    )
    cells = _without(cells, [""] if codes else _EMPTY_TEXT)
    if _any(pc.starts_with(cells, "'")):
        cells = pc.replace_substring_regex(cells, r"^'('*[=+\-@])", r"\1")
    if pc.all(pc.string_is_ascii(cells)).as_py() is False:
        # An accent may be part of its letter, or follow it.
        return cells.to_pandas().str.normalize("NFC")
    return cells.to_pandas()


def _numeric_text(name: str, original: pa.ChunkedArray, lines: Lines) -> pa.ChunkedArray | None:
    """The cells without units and spacing, if the column is one of numbers."""
    cells = _without(original, EMPTY_NUMBERS)
    if cells.null_count == len(cells):
        return None
    try:
        values = cells.cast(pa.float64())
    except pa.ArrowInvalid:
        cells = _without_unit(cells)
        # A column of text is told by its first cells, which spares searching the rest.
        if not _any(pc.match_substring_regex(cells.drop_null()[:1000], r"^\W*\d[\d\W]*([eE][+-]?\d+)?$")):
            return None
        cells = pc.replace_substring_regex(pc.replace_substring(cells, "−", "-"), _UNITS, "")
        cells = pc.if_else(
            pc.match_substring_regex(cells, _GROUPED), pc.replace_substring_regex(cells, r"[^\d.,+-]", ""), cells
        )
        stray = pc.invert(pc.or_(*(pc.match_substring_regex(cells, pattern) for pattern in _PATTERNS.values())))
    else:
        # A number would lose a code's leading zeros, or its last digits.
        if pc.all(pc.ascii_is_decimal(cells)).as_py() and (
            pc.max(values).as_py() > 2**53 or _any(pc.and_(pc.starts_with(cells, "0"), pc.not_equal(cells, "0")))
        ):
            return None
        stray = pc.invert(pc.is_finite(values))
    if not _any(stray):
        return cells
    strays, filled = cells.filter(stray), len(cells) - cells.null_count
    repeats = pc.value_counts(strays).field("counts").to_numpy()
    many_forms = len(repeats) > _MOST_CODES and len(strays) > filled / 10
    few_codes = len(cells.unique()) <= _MOST_CODES and repeats.min() > 1
    if len(strays) > filled / 2 or many_forms or few_codes:
        return None
    index = pc.index(stray, True).as_py()
    remedy = "correct it, leave it empty, or read the column as a category with --kind"
    if index == 0 and len(strays) == 1:
        remedy = "correct it or, if that row is a second header row, remove it"
    raise InputError(f'column "{name}", row {lines[index]}: "{original[index].as_py()[:40]}" is not a number; {remedy}')


def _without_unit(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Many measurements that all end in one unit, such as ``39.1 mm``, as bare numbers."""
    found = re.fullmatch(r"[+-]?[\d.,]+\s*([^\W\d]{1,3}(/\w{1,3})?|°\w?)", cells.drop_null()[0].as_py())
    if not found or not pc.all(pc.ends_with(cells, found[1])).as_py() or len(cells.unique()) <= _MOST_CODES:
        return cells
    return pc.utf8_rtrim_whitespace(pc.utf8_slice_codeunits(cells, 0, -len(found[1])))


def _decimal_marks(cells: pa.ChunkedArray) -> set[str]:
    """Those that some cell can only be read with."""
    point, comma = (pc.match_substring_regex(cells, pattern) for pattern in _PATTERNS.values())
    return {mark for mark, only in ((".", pc.and_not(point, comma)), (",", pc.and_not(comma, point))) if _any(only)}


def _numbers(name: str, cells: pa.ChunkedArray, own: set[str], shown: set[str], lines: Lines) -> "pd.Series[Any]":
    """Where the column's ``own`` cells leave the decimal mark open, the marks ``shown`` by the others decide."""
    if own != {"."} or shown != {"."} or _any(pc.match_substring(cells, ",")):
        marked = pc.match_substring_regex(cells, "[.,]")
        marks = own or shown
        # Beside decimal commas, a point may part thousands or be another hand's decimal mark.
        if _any(marked) and (len(marks) != 1 or (marks == {","} != own and _any(pc.match_substring(cells, ".")))):
            index = pc.index(marked, True).as_py()
            raise InputError(
                f'column "{name}", row {lines[index]}: "{cells[index].as_py()}" is not a number that can be read in '
                "only one way; use a decimal point and no thousands separator"
            )
        cells = pc.replace_substring(pc.replace_substring(cells, "." if marks == {","} else ",", ""), ",", ".")
    values = pd.Series(cells.cast(pa.float64()).to_numpy())
    if not ((known := values.dropna()) == known.round()).all() or known.abs().max() > 2**53:
        return values
    return values.astype("Int64" if cells.null_count else "int64")
