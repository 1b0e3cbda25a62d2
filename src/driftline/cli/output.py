"""Checking and writing a command's output file."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from driftline.errors import InputError
from driftline.files import check_can_write_file, check_can_write_in

if TYPE_CHECKING:
    from torch import Tensor

    from driftline.data.schema import Schema
    from driftline.models.base import Model

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
ROW_FORMATS = (*_SEPARATORS, ".npy")


def check_output(path: Path, formats: tuple[str, ...]) -> str:
    """The path's extension, once it is known that the file can be written."""
    if path.suffix.lower() not in formats:
        raise InputError(f'cannot write "{path}": its extension picks the format; use {" or ".join(formats)}')
    check_can_write_file(path)
    return path.suffix.lower()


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
    from driftline.data.images import MOST_GRID_PIXELS, is_image

    if model.pixel_step is None or not is_image(model.event_shape) or path.suffix.lower() not in ("", ".png"):
        if not path.suffix:
            raise InputError(f'cannot write "{path}": its extension picks the format; use {" or ".join(ROW_FORMATS)}')
        check_rows_fit(path, model.event_shape)
        return False
    if path.suffix and count * math.prod(model.event_shape[1:]) > MOST_GRID_PIXELS:
        raise InputError(f"a grid holds at most {MOST_GRID_PIXELS:,} pixels; give a folder as the output")
    return True


def write_images(path: Path, batches: Iterable["Tensor"], count: int) -> None:
    from driftline.data.images import write_folder, write_grid

    if path.suffix:
        write_grid(path, batches)
    else:
        write_folder(path, batches, count)


def check_rows_fit(path: Path, event_shape: tuple[int, ...]) -> None:
    if path.suffix.lower() != ".npy" and len(event_shape) > 1:
        raise InputError(f'cannot write "{path}": points of shape {event_shape} are not rows; use .npy')


def write_rows(path: Path, batches: Iterable["Tensor"], count: int, schema: "Schema | None") -> None:
    from driftline.data.writing import write_array, write_table

    if path.suffix.lower() == ".npy":
        write_array(path, batches, count)
    else:
        write_table(path, batches, schema, _SEPARATORS[path.suffix.lower()])


def with_progress(label: str, batches: Iterable["Tensor"], count: int) -> Iterator["Tensor"]:
    from driftline.progress import progress_bar

    done = 0
    with progress_bar(label) as report:
        for batch in batches:
            done += len(batch)
            report(done / count)
            yield batch
