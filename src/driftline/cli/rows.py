"""``driftline likelihood``, ``encode`` and ``decode``: a result for each row of a file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from driftline.cli.options import ModelFolder, Tolerance
from driftline.cli.output import ROW_FORMATS, check_output, check_rows_fit, with_progress, write_rows
from driftline.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from driftline.data.schema import Schema
    from driftline.models.base import Model

Rows = Annotated[Path, typer.Argument(metavar="DATA", help="A .csv, .tsv or .npy file with the model's columns.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="A .csv, .tsv or .npy file.")]
Calls = Annotated[int | None, typer.Option(min=1, metavar="K", help="The most model calls for each row.")]

_ROWS_AT_ONCE = 2048


def likelihood(
    folder: ModelFolder,
    data: Rows,
    output: Output,
    t: Annotated[float | None, typer.Option("--time", metavar="T", help="Score working points at this time.")] = None,
    bin_width: Annotated[float | None, typer.Option(metavar="W", help="The step that the data was rounded to.")] = None,
    calls: Calls = None,
    tolerance: Tolerance = None,
) -> None:
    """Write each row's log likelihood; outliers have the lowest."""
    model, rows = _open(folder, data, output)

    import torch

    import driftline as dl

    def score(batch: "Tensor") -> "Tensor":
        result = dl.log_likelihood(model, batch, t, bin_width=bin_width, calls=calls, tolerance=tolerance)
        return torch.stack([result.value, result.stderr, result.bits_per_dimension], 1)

    _write(output, rows, score, _floats(("log_likelihood", "stderr", "bits_per_dimension")))


def encode(folder: ModelFolder, data: Rows, output: Output, calls: Calls = None, tolerance: Tolerance = None) -> None:
    """Write the standard noise that each row comes from."""
    model, rows = _open(folder, data, output)

    from driftline.flow.latents import check_encodable, encode_points

    check_rows_fit(output, model.event_shape)
    check_encodable(model.cells(rows))
    schema = model.schema and _floats(model.schema.names)
    _write(output, rows, lambda batch: encode_points(model, batch, {"calls": calls, "tolerance": tolerance}), schema)


def decode(folder: ModelFolder, data: Rows, output: Output, calls: Calls = None, tolerance: Tolerance = None) -> None:
    """Write the data that each row of standard noise becomes."""
    model, rows = _open(folder, data, output)

    from driftline.flow.latents import decode_points

    check_rows_fit(output, model.event_shape)
    _write(
        output, rows, lambda batch: decode_points(model, batch, {"calls": calls, "tolerance": tolerance}), model.schema
    )


def _open(folder: Path, data: Path, output: Path) -> tuple["Model", "Tensor"]:
    check_output(output, ROW_FORMATS)
    if output.exists() and data.exists() and output.samefile(data):
        raise InputError(f'cannot write "{output}": it is the input; choose another name')

    import driftline as dl
    from driftline.data.reading import read_data
    from driftline.data.schema import rows_and_schema

    model = dl.load(folder)
    named = model.schema is not None and data.suffix.lower() != ".npy"
    rows = rows_and_schema(read_data(data, list(map(str, model.schema.names)) if model.schema and named else None))[0]
    # A table has a column even where the model's points are single numbers.
    return model, model.as_points(rows[:, 0] if not model.event_shape and rows.shape[1:] == (1,) else rows)


def _floats(names: tuple[str | int, ...]) -> "Schema":
    from driftline.data.schema import Schema

    return Schema.of_floats(names)


def _write(output: Path, rows: "Tensor", compute: Callable[["Tensor"], "Tensor"], schema: "Schema | None") -> None:
    write_rows(output, with_progress("working", map(compute, rows.split(_ROWS_AT_ONCE)), len(rows)), len(rows), schema)
    typer.echo(f"Wrote {len(rows):,} rows to {output}.", err=True)
