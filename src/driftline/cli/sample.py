"""``driftline sample``."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from driftline.cli.options import ModelSource, Precision, SolverName, Tolerance, chosen_solver
from driftline.cli.output import ROW_FORMATS, check_data_output, holds_images, with_progress, write_images, write_rows
from driftline.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from driftline.models.base import Model


def sample(
    source: ModelSource,
    n: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many samples to draw.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="OUT", help="A .csv, .tsv or .npy file, a .png picture, or a folder for images."
        ),
    ],
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="S", help="Sample i depends only on this and i. [default: a new one]"),
    ] = None,
    calls: Annotated[
        int | None,
        typer.Option(min=1, metavar="K", help="The most model calls for each sample. [default: 32]"),
    ] = None,
    solver: SolverName = None,
    tolerance: Tolerance = None,
    eta: Annotated[float, typer.Option(min=0, metavar="H", help="Above 0, take stochastic steps.")] = 0.0,
    precision: Precision = "full",
) -> None:
    """Draw new samples from a model."""
    check_data_output(output, (*ROW_FORMATS, ".png"))

    import driftline as dl
    from driftline.random import resolve_seed

    rule, model, seed = chosen_solver(solver), dl.load(source, precision=precision), resolve_seed(seed)
    images, picture = holds_images(output, model, n), output.suffix.lower() == ".png"
    if picture and not images:
        from driftline.plots.points import MOST_POINTS

        if n > MOST_POINTS:
            raise InputError(f"a picture shows at most {MOST_POINTS:,} samples; lower -n")

    batches = with_progress(
        "sampling", dl.sample_batches(model, n, seed=seed, calls=calls, solver=rule, tolerance=tolerance, eta=eta), n
    )
    if images:
        write_images(output, batches, n)
    elif picture:
        _draw(output, batches, model)
    else:
        write_rows(output, batches, n, model.schema)
    typer.echo(f"Wrote {n:,} samples to {output} (seed {seed}).", err=True)


def _draw(path: Path, batches: Iterator["Tensor"], model: "Model") -> None:
    import torch

    from driftline.data.layout import default_names
    from driftline.plots.points import samples_figure, save_figure
    from driftline.tensors import flat

    points = flat(torch.cat(list(batches))).double().numpy()
    names = default_names(points.shape[1]) if model.schema is None else list(map(str, model.schema.names))
    save_figure(samples_figure(points, names), path)
