"""The largest tables that are accepted."""

from driftline.errors import InputError

MOST_ROWS = 50_000_000
MOST_COLUMNS = 5_000
MOST_CELLS = 500_000_000
MOST_CATEGORIES = 10_000


def check_table_size(rows: int, columns: int, name: str) -> None:
    sizes = (columns, MOST_COLUMNS, "columns"), (rows, MOST_ROWS, "rows"), (rows * columns, MOST_CELLS, "cells")
    for count, limit, what in sizes:
        if count > limit:
            raise InputError(
                f"{name} has about {count:,} {what}, and the limit is {limit:,}; use fewer, or give a .npy array"
            )
