"""Reading numeric CSV, TSV and .npy files."""

import csv
import difflib
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from driftline.data.layout import Layout, default_names, find_layout
from driftline.errors import InputError

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})+$"


def read_data(path: Path, columns: list[str] | None = None) -> pd.DataFrame | npt.NDArray[Any]:
    """A table as a data frame, or a .npy file as an array; of a table, only ``columns`` if they are given."""
    if not path.is_file():
        fault = "it is a folder" if path.is_dir() else "there is no such file"
        raise InputError(f'cannot read "{path}": {fault}; give a .csv, .tsv or .npy file')
    if path.suffix.lower() == ".npy":
        return _read_array(path, columns)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise InputError(f'cannot read "{path}": its extension is not .csv, .tsv, .txt or .npy; save it as one')
    try:
        return _read_table(path, columns)
    except (UnicodeDecodeError, csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f'cannot read "{path}": it is not a table in UTF-8 text; save it as "CSV UTF-8"') from error


def _read_array(path: Path, columns: list[str] | None) -> pd.DataFrame | npt.NDArray[Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f'cannot read "{path}": it is not a whole .npy array of numbers; save it again') from error
    if columns is None:
        return array
    if array.ndim != 2:
        raise InputError(f'"{path}" has shape {array.shape}, so it has no columns; leave out --columns')
    return pd.DataFrame(array[:, _choose(path, default_names(array.shape[1]), columns)], columns=columns)


def _read_table(path: Path, columns: list[str] | None) -> pd.DataFrame:
    layout = find_layout(path, columns)
    chosen = None if columns is None else _choose(path, layout.names, columns)
    cells, lines = _read_cells(path, layout)
    if len(lines) == 0:
        raise InputError(f'"{path}" has a header but no rows; give a file with rows of numbers')
    if chosen is None:
        # With no name, a first column is pandas's or R's row labels, and an empty one is a stray separator.
        for index, name in enumerate(layout.names):
            if index and not name and pc.any(pc.not_equal(cells[index], "")).as_py():
                raise InputError(f'"{path}": column {index + 1} has no name; name it or choose columns with --columns')
        chosen = _choose(path, layout.names, [name for name in layout.names if name])

    decimal_comma = layout.separator != "," and _has_decimal_commas([cells[index] for index in chosen])
    names = layout.names
    frame = pd.DataFrame({names[i]: _numbers(cells[i], decimal_comma, names[i], lines) for i in chosen})
    labelled_total = any(column[-1].as_py().lower().rstrip(":") in _TOTAL_LABELS for column in cells)
    if labelled_total and np.isclose(frame[:-1].sum(), frame.iloc[-1], rtol=1e-3).any():
        raise InputError(f'"{path}", row {lines[-1]}: it is the total of the rows above, not data; remove it')
    return frame


def _choose(path: Path, names: list[str], wanted: list[str]) -> list[int]:
    for name in wanted:
        if name not in names:
            likely = [n for n in names if n.lower() == name.lower()] or difflib.get_close_matches(name, names, n=1)
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            remedy = f'did you mean "{likely[0]}"?' if likely else f"choose from {listed}"
            raise InputError(f'"{path}" has no column "{name}"; {remedy}')
        if names.count(name) > 1:
            raise InputError(f'"{path}" has two columns named "{name}"; rename one')
        if wanted.count(name) > 1:
            raise InputError(f'--columns names "{name}" twice; name each column once')
    return [names.index(name) for name in wanted]


def _read_cells(path: Path, layout: Layout) -> tuple[list[pa.ChunkedArray], npt.NDArray[np.int64]]:
    """Each column's trimmed text, without the blank rows, and each row's number in the file."""
    uneven = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "error" if row.text.strip(f" {layout.separator}") else "skip"

    keys = [str(index) for index in range(len(layout.names))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            # On one thread, Arrow knows the number of a bad row.
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=1 << 24, skip_rows=layout.lines_above, column_names=keys
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if uneven:
            raise InputError(
                f'"{path}", row {uneven[-1].number}: it has {uneven[-1].actual_columns} cell(s) and the first row has '
                f"{len(keys)}; correct or remove it"
            ) from error
        if "Empty CSV file" in str(error) or "Could not skip" in str(error):
            return [], np.empty(0, np.int64)
        raise
    lines = layout.lines_above + 1 + np.arange(len(table) + len(uneven))
    lines = lines[~np.isin(lines, [row.number for row in uneven])]
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    filled = reduce(pc.or_, (pc.not_equal(column, "") for column in cells))
    return [column.filter(filled) for column in cells], lines[filled.to_numpy()]


def _has_decimal_commas(columns: list[pa.ChunkedArray]) -> bool:
    """Only if no cell has a point, and some comma cannot be a thousands separator."""
    if any(pc.any(pc.match_substring(column, ".")).as_py() for column in columns):
        return False
    with_commas = (column.filter(pc.match_substring(column, ",")) for column in columns)
    return any(pc.all(pc.match_substring_regex(column, _THOUSANDS)).as_py() is False for column in with_commas)


def _numbers(cells: pa.ChunkedArray, decimal_comma: bool, name: str, lines: npt.NDArray[np.int64]) -> npt.NDArray[Any]:
    text = pc.replace_substring(cells, ",", ".") if decimal_comma else cells
    try:
        values = text.cast(pa.float64()).to_numpy()
        good = np.isfinite(values)
    except pa.ArrowInvalid:
        good = pc.match_substring_regex(text, _NUMBER).to_numpy()
    if not good.all():
        index = int(good.argmin())
        cell = cells[index].as_py()
        fault = f'"{cell[:40]}" is not a number' if cell else "the cell is empty"
        if "," in cell and any(map(str.isdigit, cell)):
            fault += " that can be read in only one way (use a decimal point and no thousands separator)"
        raise InputError(f'column "{name}", row {lines[index]}: {fault}; correct it or choose columns with --columns')
    whole = (values == values.round()).all() and np.abs(values).max() <= 2**53
    return values.astype(np.int64) if whole else values
