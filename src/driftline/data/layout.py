"""Finding the table in a text file: its separator, its header, and where its rows begin."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from driftline.data.parsing import EMPTY_NUMBERS
from driftline.errors import InputError

# The comma is last so that it loses ties: it may be a decimal mark.
_SEPARATORS = "\t;|,"
_LINES_READ = 100
# A lone sign or a signed number is no formula.
_FORMULA = re.compile(r"'*([=@\t\r]|[+-](?![\d.]*$))")


@dataclass(frozen=True)
class Layout:
    """``names`` has one entry for each cell of a row; ``lines_above`` come before the first row of data."""

    separator: str
    names: list[str]
    lines_above: int
    estimated_rows: int


def default_names(count: int) -> list[str]:
    return [f"x{index}" for index in range(count)]


def guarded(name: str) -> str:
    """Text that a spreadsheet will show as text and not run. Reading it back removes the guard."""
    return f"'{name}" if _FORMULA.match(name) else name


def find_layout(path: Path, shown: Path, wanted: list[str] | None, separator: str | None = None) -> Layout:
    """``shown`` is the file's name in messages."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, _LINES_READ))
    if separator is None:
        separator = max(_SEPARATORS, key=lambda candidate: _agreeing_rows(_rows(lines, candidate)))
        if not _agreeing_rows(_rows(lines, separator)):
            separator = "\t" if path.suffix.lower() == ".tsv" else ","
    estimate = path.stat().st_size * len(lines) // max(1, sum(len(line.encode()) for line in lines))
    rows = _rows(lines, separator)
    if not rows:
        raise InputError(f'"{shown}" is empty; give a file with rows of data')

    has_columns = any(any(cells[1:]) for _, cells in rows)
    titles = next(index for index, (_, cells) in enumerate(rows) if any(cells[1:]) or not has_columns)
    (line, first), below = rows[titles], [cells for _, cells in rows[titles + 1 :]]
    if _is_header(first, below, wanted):
        if not (wanted and set(wanted) <= set(first)) and _resembles_data(first, below):
            raise InputError(
                f'"{shown}", row {line}: it looks like data and not like names; add a header, or if these are names '
                "pass them to --columns"
            )
        # numpy.savetxt writes its header as a comment.
        names = [first[0].removeprefix("# "), *first[1:]]
        return Layout(separator, [name[1:] if guarded(name[1:]) == name else name for name in names], line, estimate)

    if titles:
        raise InputError(
            f'"{shown}", row {rows[0][0]}: one cell stands above rows of {len(first)} values; '
            "give each column a name, and use a decimal point"
        )
    if below and all(name.isdigit() for name in first) and not any(cell.isdigit() for row in below for cell in row):
        raise InputError(
            f'"{shown}", row {line}: these whole numbers could be names or data; '
            "if they are names pass them to --columns, and if not add a header"
        )
    return Layout(separator, default_names(len(first)), line - 1, estimate)


def _rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    numbered = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in numbered if any(cells)]


def _agreeing_rows(rows: list[tuple[int, list[str]]]) -> int:
    """How many rows split into the commonest number of cells, if that is more than one."""
    width, count = Counter(len(cells) for _, cells in rows).most_common(1)[0] if rows else (1, 0)
    return count if width > 1 else 0


def _is_header(cells: list[str], below: list[list[str]], wanted: list[str] | None) -> bool:
    filled = [cell for cell in cells if cell]
    counts_up = filled == [str(index) for index in range(len(filled))]
    numbered_by_pandas = counts_up and (len(filled) > 3 or any("." in cell for row in below for cell in row))
    named_by_user = wanted is not None and set(wanted) <= set(cells)
    return numbered_by_pandas or named_by_user or not all(map(_could_be_data, cells))


def _resembles_data(cells: list[str], below: list[list[str]]) -> bool:
    """Whether every column of numbers has a number for its name, and something else speaks against a header."""
    columns = list(zip(*(row for row in below if len(row) == len(cells)), strict=True))
    named = [
        name for name, column in zip(cells, columns, strict=False) if any(column) and all(map(_could_be_data, column))
    ]
    recurs = any(
        name and name in column and not _could_be_data(name) for name, column in zip(cells, columns, strict=False)
    )
    return any(named) and all(map(_could_be_data, named)) and (recurs or any("." in name for name in named))


def _could_be_data(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return cell in EMPTY_NUMBERS
    return True
