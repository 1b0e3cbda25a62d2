"""Options that several commands share."""

import csv
from pathlib import Path
from typing import Annotated

import typer

Columns = Annotated[
    str | None, typer.Option(metavar="A,B", help="The columns to use, in this order. [default: all of them]")
]
Seed = Annotated[int, typer.Option(min=0, metavar="S", help="The seed of all randomness.")]

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `driftline fit` wrote.")]
Tolerance = Annotated[float | None, typer.Option(metavar="E", help="The error allowed in each adaptive step.")]
Noise = Annotated[str, typer.Option(metavar="FAMILY", help="gaussian, laplace, uniform or student-t:DF.")]


def column_names(columns: str | None) -> list[str] | None:
    """The names in a ``--columns`` value, where a name with a comma is quoted as in a CSV file."""
    if columns is None:
        return None
    return [name.strip() for row in csv.reader(columns.splitlines(), skipinitialspace=True) for name in row] or [""]
