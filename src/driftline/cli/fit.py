"""``driftline fit``."""

from pathlib import Path
from typing import Annotated

import typer

from driftline.cli.options import Columns, Noise, Seed, column_names
from driftline.errors import InputError


def fit(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A numeric .csv, .tsv or .npy file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The folder to save the model in.")],
    columns: Columns = None,
    seconds: Annotated[float | None, typer.Option(metavar="S", help="The most time to train for.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most steps to train for. [default: 8000]")
    ] = None,
    seed: Seed = 0,
    noise: Noise = "gaussian",
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Save the exact model, which holds the rows and can only repeat them."),
    ] = False,
) -> None:
    """Fit a model to a data file."""
    if exact and (seconds, steps) != (None, None):
        raise InputError("--exact does no training; leave out --seconds and --steps")

    import driftline as dl
    from driftline.data.reading import read_data
    from driftline.noise.standard import named_family
    from driftline.storage import check_can_save

    family = named_family(noise)
    check_can_save(output)
    rows = read_data(data, column_names(columns))
    if exact:
        dl.Empirical(rows, noise=family).save(output)
        typer.echo(f"Saved {output}, the exact model of {len(rows):,} rows; it contains them.", err=True)
        return

    model = dl.fit(rows, seconds=seconds, steps=steps, seed=seed, noise=family)
    model.save(output)
    done = model.training
    ending = ", then stopped because held-out rows no longer improved" if done["stopped_early"] else ""
    typer.echo(
        f"Saved {output}. Trained for {done['steps']:,} steps on {done['rows']:,} rows of shape {model.event_shape}, "
        f"{done['held_out']:,} of them held out{ending}.",
        err=True,
    )
