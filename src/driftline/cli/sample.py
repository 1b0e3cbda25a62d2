"""``driftline sample``."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from driftline.errors import InputError
from driftline.files import check_can_write_file

if TYPE_CHECKING:
    from torch import Tensor

    from driftline.models.base import Model

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def sample(
    folder: Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `driftline fit` wrote.")],
    n: Annotated[int, typer.Option("-n", min=1, metavar="N", help="How many samples to draw.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="OUT", help="A .csv, .tsv or .npy file, or a .png picture."),
    ],
    seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="S", help="Sample i depends only on this and i. [default: a new one]"),
    ] = None,
    calls: Annotated[
        int | None,
        typer.Option(min=1, metavar="K", help="The most model calls for each sample. [default: 32]"),
    ] = None,
    solver: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as euler, heun or adaptive. [default: the best for the budget]"),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="E", help="Take adaptive steps with this error, in place of --calls."),
    ] = None,
) -> None:
    """Draw new samples from a model."""
    kind = output.suffix.lower()
    if kind not in (*_SEPARATORS, ".npy", ".png"):
        raise InputError(f'cannot write "{output}": its extension picks the format; use .csv, .tsv, .npy or .png')
    check_can_write_file(output)

    import driftline as dl
    from driftline.data.writing import write_array, write_table
    from driftline.random import resolve_seed

    model, seed = dl.load(folder), resolve_seed(seed)
    if kind != ".npy" and len(model.event_shape) > 1:
        raise InputError(f'cannot write "{output}": samples of shape {model.event_shape} are not rows; use .npy')
    if kind == ".png":
        from driftline.plots.points import MOST_POINTS

        if n > MOST_POINTS:
            raise InputError(f"a picture shows at most {MOST_POINTS:,} samples; lower -n")

    batches = _with_progress(dl.sample_batches(model, n, seed=seed, calls=calls, solver=solver, tolerance=tolerance), n)
    if kind == ".npy":
        write_array(output, batches, n)
    elif kind == ".png":
        _draw(output, batches, model)
    else:
        write_table(output, batches, model.schema, _SEPARATORS[kind])
    typer.echo(f"Wrote {n:,} samples to {output} (seed {seed}).", err=True)


def _with_progress(batches: Iterator["Tensor"], count: int) -> Iterator["Tensor"]:
    from driftline.progress import progress_bar

    done = 0
    with progress_bar("sampling") as report:
        for batch in batches:
            done += len(batch)
            report(done / count)
            yield batch


def _draw(path: Path, batches: Iterator["Tensor"], model: "Model") -> None:
    import torch

    from driftline.data.layout import default_names
    from driftline.plots.points import samples_figure, save_png
    from driftline.tensors import flat

    points = flat(torch.cat(list(batches))).double().numpy()
    names = default_names(points.shape[1]) if model.schema is None else list(map(str, model.schema.names))
    save_png(samples_figure(points, names), path)
