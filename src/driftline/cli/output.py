"""Checking and writing a command's output file."""

import math
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import typer

from driftline.errors import InputError
from driftline.files import check_can_write_file, check_can_write_in

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from driftline.models.base import Model

_Rows = TypeVar("_Rows", bound=Sized)
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
ROW_FORMATS = (*_SEPARATORS, ".npy")


def say(message: str) -> None:
    from driftline.ranks import is_first_rank

    if is_first_rank():
        typer.echo(printable(message), err=True)


def printable(message: str) -> str:
    """A message may quote a user's cell, which must not move the cursor or break the line."""
    return "".join(character if character.isprintable() else " " for character in message)


def check_output(path: Path, formats: tuple[str, ...]) -> None:
    if path.suffix.lower() not in formats:
        raise InputError(f'cannot write "{path}": its extension picks the format; use {" or ".join(formats)}')
    check_can_write_file(path)


def check_data_output(path: Path, formats: tuple[str, ...]) -> None:
    """As :func:`check_output`, where a name with no extension is a folder of images."""
    if path.suffix:
        check_output(path, formats)
    elif path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f'cannot write "{path}": it exists and is not an empty folder; choose another name')
    else:
        check_can_write_in(path.resolve().parent, path)


def holds_images(path: Path, model: "Model", count: int) -> bool:
    """Whether this output is a grid or a folder of the model's images. It is refused if it cannot hold its data."""
    from driftline.data.images import MOST_GRID_PIXELS
    from driftline.pixels import image_shape

    if pixel_range(model) is None or path.suffix.lower() not in ("", ".png"):
        if not path.suffix:
            raise InputError(f'cannot write "{path}": its extension picks the format; use {" or ".join(ROW_FORMATS)}')
        check_rows_fit(path, model.event_shape)
        return False
    if path.suffix and count * math.prod(image_shape(model.event_shape)[1:]) > MOST_GRID_PIXELS:
        raise InputError(f"a grid holds at most {MOST_GRID_PIXELS:,} pixels; give a folder as the output")
    return True


def pixel_range(model: "Model") -> tuple[float, float] | None:
    """The values of black and of white, if the model's data is images that a PNG file can hold."""
    import torch

    from driftline.data.images import is_image
    from driftline.pixels import image_shape

    if len(model.event_shape) not in (2, 3) or not is_image(image_shape(model.event_shape)):
        return None
    if model.pixel_step is not None:
        return -1.0, 1.0
    if model.transform is None or model.transform.limits is None:
        return None
    spread = model.transform.centre + torch.tensor([[-3], [3]], device=model.device) * model.transform.scale
    low, high = model.transform.limits.where(model.transform.limits.isfinite(), spread)
    return float(low.min()), float(high.max())


def write_images(path: Path, batches: Iterable["Tensor"], count: int, model: "Model") -> None:
    from driftline.data.images import write_folder, write_grid
    from driftline.pixels import channels_first

    black, white = pixel_range(model) or (-1, 1)
    if (black, white) != (-1, 1):
        batches = ((batch - black) * (2 / ((white - black) or 1)) - 1 for batch in batches)
    batches = map(channels_first, batches)
    if path.suffix:
        write_grid(path, batches)
    else:
        write_folder(path, batches, count)


def check_rows_fit(path: Path, event_shape: tuple[int, ...]) -> None:
    if path.suffix.lower() != ".npy" and len(event_shape) > 1:
        raise InputError(f'cannot write "{path}": points of shape {event_shape} are not rows; use .npy')


def write_rows(path: Path, batches: Iterable["Tensor | pd.DataFrame"], count: int) -> None:
    from driftline.data.writing import write_array, write_table

    if path.suffix.lower() == ".npy":
        write_array(path, batches, count)
    else:
        write_table(path, batches, _SEPARATORS[path.suffix.lower()])


def as_written(path: Path, model: "Model", rows: "Tensor", labels: "Tensor | None" = None) -> "Tensor | pd.DataFrame":
    """A model's rows as a frame, if it has columns and the output is a table."""
    return rows if model.schema is None or path.suffix.lower() == ".npy" else model.frame(rows, labels)


def with_progress(label: str, batches: Iterable[_Rows], count: int) -> Iterator[_Rows]:
    from driftline.progress import progress_bar

    done = 0
    with progress_bar(label) as report:
        for batch in batches:
            done += len(batch)
            report(done / count)
            yield batch
