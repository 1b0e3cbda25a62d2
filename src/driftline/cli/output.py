"""Checking and writing a command's output file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from driftline.errors import InputError
from driftline.files import check_can_write_file

if TYPE_CHECKING:
    from torch import Tensor

    from driftline.data.schema import Schema

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
ROW_FORMATS = (*_SEPARATORS, ".npy")


def check_output(path: Path, formats: tuple[str, ...]) -> str:
    """The path's extension, once it is known that the file can be written."""
    if path.suffix.lower() not in formats:
        raise InputError(f'cannot write "{path}": its extension picks the format; use {" or ".join(formats)}')
    check_can_write_file(path)
    return path.suffix.lower()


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
