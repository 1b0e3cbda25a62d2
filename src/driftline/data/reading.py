"""Reading tables and .npy files."""

import csv
import difflib
import os
import tempfile
from collections.abc import Callable, Collection
from datetime import date, datetime, time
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
from driftline.data.limits import check_table_size
from driftline.data.parsing import Lines, typed_frame
from driftline.errors import InputError

IsText = Callable[[str], bool]

_TEXT_FORMATS = (".csv", ".tsv", ".txt")
_FORMATS = ", ".join([*_TEXT_FORMATS, ".xlsx", ".parquet"]) + " or .npy"
_SUMMARIES = r"(?i)^((grand )?totals?|sum|average|mean):?$"


def read_data(
    path: Path, columns: list[str] | None = None, text: IsText = lambda name: False, sheet: str | None = None
) -> pd.DataFrame | npt.NDArray[Any]:
    """A table as a data frame whose index is the row in the file, or a .npy file as an array."""
    if not path.is_file():
        fault = "it is a folder" if path.is_dir() else "there is no such file"
        raise InputError(f'cannot read "{path}": {fault}; give a {_FORMATS} file')
    suffix = path.suffix.lower()
    if sheet is not None and suffix != ".xlsx":
        raise InputError(f'"{path}" has no sheets; leave out --sheet')
    match suffix:
        case ".npy":
            return _read_array(path, columns)
        case ".parquet":
            return _read_parquet(path, columns)
        case ".xlsx":
            return _read_workbook(path, columns, text, sheet)
    if suffix not in _TEXT_FORMATS:
        raise InputError(f'cannot read "{path}": its extension is not {_FORMATS}; save it as one')
    try:
        return _read_text(path, path, columns, text)
    except (UnicodeDecodeError, csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f'cannot read "{path}": it is not a table in UTF-8 text; save it as "CSV UTF-8"') from error


def read_table(
    path: str | os.PathLike[str],
    columns: list[str] | None = None,
    *,
    text: Collection[str] = (),
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, xlsx or Parquet file as ``driftline fit`` does.

    Args:
        columns: The only ones to read, in this order.
        text: Columns that stay text, even if they hold numbers.
        sheet: Which of a workbook's to read, if several hold data.
    """
    table = read_data(Path(path), columns, text.__contains__, sheet)
    if not isinstance(table, pd.DataFrame):
        raise InputError(f'"{path}" is an array and not a table; open it with numpy.load')
    return table.reset_index(drop=True)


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


def _read_parquet(path: Path, columns: list[str] | None) -> pd.DataFrame:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            if columns is not None:
                _choose(path, file.schema_arrow.names, columns)
            check_table_size(file.metadata.num_rows, len(columns or file.schema_arrow.names), f'"{path}"')
            table = file.read(columns)
        frame = table.to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f'cannot read "{path}": it is not a whole Parquet file; save it again') from error
    # A named index is a column that pandas set aside, and whole numbers with gaps have become floats.
    frame = frame.reset_index(drop=not all(frame.index.names))
    whole = [field.name for field in table.schema if pa.types.is_integer(field.type) and table[field.name].null_count]
    return frame.astype({name: "Int64" for name in whole if name in frame}).set_axis(np.arange(1, len(frame) + 1))


def _read_workbook(path: Path, columns: list[str] | None, text: IsText, sheet: str | None) -> pd.DataFrame:
    """Its cells are written out as text, so that one set of rules serves every table."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise InputError(f'"{path}" has no sheet "{sheet}"; choose from {", ".join(book.sheet_names)}')
            visible = [entry.name for entry in book.sheets_metadata if entry.visible == SheetVisibleEnum.Visible]
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False) for name in ([sheet] if sheet else visible)
            }
    except CalamineError as error:
        raise InputError(f'cannot read "{path}": it is not a whole, unlocked workbook; save it again') from error
    filled = [name for name, cells in sheets.items() if cells.height > 1]
    # Beside a table, a sheet of one column is its notes.
    filled = [name for name in filled if sheets[name].width > 1] or filled
    if len(filled) != 1:
        fault = f"data on the sheets {', '.join(filled)}; choose one with --sheet" if filled else "no rows; add some"
        raise InputError(f'"{path}" has {fault}')
    cells = sheets[filled[0]]
    check_table_size(cells.height, cells.width, f'"{path}"')
    with tempfile.TemporaryDirectory() as scratch:
        with (copy := Path(scratch, "sheet.tsv")).open("w", encoding="utf-8", newline="") as file:
            rows = cells.to_python(skip_empty_area=False)
            first = cells.start[1] if cells.start else 0
            csv.writer(file, delimiter="\t").writerows(map(_cell_text, row[first:]) for row in rows)
        table = _read_text(copy, path, columns, text, "\t")
    dates = {_cell_text(cell) for row in rows for cell in row if isinstance(cell, date)}
    dated = (
        [name for name, cells in table.items() if cells.notna().any() and cells.dropna().isin(dates).all()]
        if dates
        else []
    )
    return table.assign(**{str(name): pd.to_datetime(table[name], format="ISO8601") for name in dated})


def _cell_text(cell: object) -> object:
    if isinstance(cell, float):
        # A spreadsheet shows 15 digits, and the rest are rounding.
        return f"{cell:.15g}"
    if isinstance(cell, datetime):
        return cell.isoformat(" ", "seconds")
    return cell.isoformat() if isinstance(cell, date | time) else cell


def _read_text(
    path: Path, shown: Path, columns: list[str] | None, text: IsText, separator: str | None = None
) -> pd.DataFrame:
    layout = find_layout(path, shown, columns, separator)
    chosen = None if columns is None else _choose(shown, layout.names, columns)
    check_table_size(layout.estimated_rows, len(columns or layout.names), f'"{shown}"')
    cells, lines = _read_cells(path, shown, layout)
    if len(lines) == 0:
        raise InputError(f'"{shown}" has a header but no rows; give a file with rows of data')
    if chosen is None:
        # With no name, a first column is pandas's or R's row labels, and an empty one is a stray separator.
        for index, name in enumerate(layout.names):
            if index and not name and pc.any(pc.not_equal(cells[index], "")).as_py():
                raise InputError(
                    f'"{shown}": column {index + 1} has no name; name it, remove any second header row, or choose '
                    "columns with --columns"
                )
        chosen = _choose(shown, layout.names, [name for name in layout.names if name])
    _check_last_row(shown, cells, lines)
    return typed_frame({layout.names[index]: cells[index] for index in chosen}, lines, text)


def _check_last_row(path: Path, cells: list[pa.ChunkedArray], lines: Lines) -> None:
    last = [column[-1].as_py() for column in cells]
    first = next(place for place, cell in enumerate(last) if cell)
    if len(lines) < 3 or len(cells) < 2 or pc.sum(pc.equal(cells[first], last[first])).as_py() > 1:
        return
    if pc.match_substring_regex(last[first], _SUMMARIES).as_py():
        raise InputError(f'"{path}", row {lines[-1]}: it is the total or the mean of the rows above; remove it')
    if first == 0 and not any(last[1:]) and len(cells) > 2 and " " in last[0] and " " not in cells[0][0].as_py():
        raise InputError(f'"{path}", row {lines[-1]}: it looks like a note below the table, not data; remove it')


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


def _read_cells(path: Path, shown: Path, layout: Layout) -> tuple[list[pa.ChunkedArray], Lines]:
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
                f'"{shown}", row {uneven[-1].number}: it has {uneven[-1].actual_columns} cell(s) and the first row has '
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
