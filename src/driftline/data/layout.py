"""Finding the table in a text file: its separator, its header, and where its rows begin."""

import csv
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from driftline.errors import InputError

# The comma is last so that it loses ties: it may be a decimal mark.
_SEPARATORS = "\t;|,"
_LINES_READ = 100
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Layout:
    """``names`` has one entry for each cell of a row; ``lines_above`` come before the first row of data."""

    separator: str
    names: list[str]
    lines_above: int


def default_names(count: int) -> list[str]:
    return [f"x{index}" for index in range(count)]


def guarded(name: str) -> str:
    """A column name that a spreadsheet will show as text and not run. Reading it back removes the guard."""
    return f"'{name}" if name.lstrip("'").startswith(_FORMULA_STARTS) else name


def find_layout(path: Path, wanted: list[str] | None) -> Layout:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(file, _LINES_READ))
    separator = max(_SEPARATORS, key=lambda candidate: _agreeing_rows(_rows(lines, candidate)))
    if not _agreeing_rows(_rows(lines, separator)):
        separator = "\t" if path.suffix.lower() == ".tsv" else ","
    rows = _rows(lines, separator)
    if not rows:
        raise InputError(f'"{path}" is empty; give a file with rows of numbers')

    has_columns = any(any(cells[1:]) for _, cells in rows)
    titles = next(index for index, (_, cells) in enumerate(rows) if any(cells[1:]) or not has_columns)
    (line, first), below = rows[titles], [cells for _, cells in rows[titles + 1 :]]
    if _is_header(first, below, wanted):
        # numpy.savetxt writes its header as a comment.
        names = [first[0].removeprefix("# "), *first[1:]]
        return Layout(separator, [name[1:] if guarded(name[1:]) == name else name for name in names], line)

    if titles:
        raise InputError(
            f'"{path}", row {rows[0][0]}: one cell stands above rows of {len(first)} numbers; '
            "give each column a name, and use a decimal point"
        )
    if below and all(name.isdigit() for name in first) and not any(cell.isdigit() for row in below for cell in row):
        raise InputError(
            f'"{path}", row {line}: these whole numbers could be names or data; '
            "if they are names pass them to --columns, and if not add a header"
        )
    return Layout(separator, default_names(len(first)), line - 1)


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


def _could_be_data(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return cell in ("", "NA")
    return True
