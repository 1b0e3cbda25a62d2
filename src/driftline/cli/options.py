"""Options that several commands share."""

import csv
from typing import Annotated

import typer

Columns = Annotated[
    str | None, typer.Option(metavar="A,B", help="The columns to use, in this order. [default: all of them]")
]
Seed = Annotated[int, typer.Option(min=0, metavar="S", help="The seed of all randomness.")]


def column_names(columns: str | None) -> list[str] | None:
    """The names in a ``--columns`` value, where a name with a comma is quoted as in a CSV file."""
    if columns is None:
        return None
    return [name.strip() for row in csv.reader(columns.splitlines(), skipinitialspace=True) for name in row] or [""]
