"""Writing tables and .npy files, a batch at a time."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor

from driftline.data.layout import default_names, guarded
from driftline.errors import InputError
from driftline.files import replacing
from driftline.tensors import flat

Batches = Iterable[Tensor | pd.DataFrame]

_MOST_SHEET_ROWS = (1 << 20) - 1


def write_rows(path: Path, batches: Batches, count: int) -> None:
    """``count`` rows, in the format that the extension names."""
    suffix = path.suffix.lower()
    if suffix == ".xlsx" and count > _MOST_SHEET_ROWS:
        raise InputError(f"a sheet holds at most {_MOST_SHEET_ROWS:,} rows; write a .csv or .parquet file")
    with replacing(path) as draft:
        match suffix:
            case ".npy":
                _write_array(draft, batches, count)
            case ".parquet":
                _write_parquet(draft, _frames(batches))
            case ".xlsx":
                _write_workbook(draft, _frames(batches))
            case _:
                _write_text(draft, _frames(batches), "\t" if suffix == ".tsv" else ",")


def _frames(batches: Batches) -> Iterator[pd.DataFrame]:
    for batch in batches:
        if isinstance(batch, Tensor):
            yield pd.DataFrame(_as_array(flat(batch)), columns=default_names(flat(batch).shape[1]))
        else:
            yield batch.rename(columns=str)


def _write_text(path: Path, frames: Iterator[pd.DataFrame], separator: str) -> None:
    options, first = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator), next(frames)
    # Arrow would quote every name.
    header = io.StringIO()
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow(map(guarded, first.columns))
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        for frame in chain([first], frames):
            columns = [_for_text(cells) for _, cells in frame.items()]
            if len(columns) == 1 and columns[0].null_count:
                # A blank line would be no row at all.
                columns = [columns[0].cast(pa.string()).fill_null("")]
            pyarrow.csv.write_csv(pa.table(columns, names=list(frame.columns)), file, options)


def _for_text(cells: "pd.Series[Any]") -> pa.Array:
    if cells.dtype.kind in "biuf":
        return pa.array(cells)
    places, distinct = pd.factorize(cells)
    texts = pa.array([guarded(text) for text in distinct.astype(str)], pa.string())
    return texts.take(pa.array(places, mask=places < 0))


def _write_parquet(path: Path, frames: Iterator[pd.DataFrame]) -> None:
    from pyarrow import parquet

    def table(frame: pd.DataFrame) -> pa.Table:
        # Arrow needs one type for a column, even if it is mixed or, so far, empty.
        loose = [
            name for name, cells in frame.items() if pd.api.types.infer_dtype(cells).startswith(("mixed", "empty"))
        ]
        return pa.Table.from_pandas(frame.astype(dict.fromkeys(loose, "string")), preserve_index=False)

    first = table(next(frames))
    with parquet.ParquetWriter(path, first.schema) as writer:
        for part in chain([first], map(table, frames)):
            writer.write_table(part.cast(first.schema))


def _write_workbook(path: Path, frames: Iterator[pd.DataFrame]) -> None:
    from xlsxwriter import Workbook

    options = {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False, "remove_timezone": True}
    with Workbook(
        str(path), options | {"default_date_format": "yyyy-mm-dd hh:mm:ss", "nan_inf_to_errors": True}
    ) as book:
        sheet, first = book.add_worksheet(), next(frames)
        # The general writer takes {=...} for a formula whatever the options say.
        sheet.add_write_handler(str, lambda _, row, column, text, *rest: sheet.write_string(row, column, text))
        rows = (
            row for frame in chain([first], frames) for row in frame.astype(object).where(frame.notna(), None).values
        )
        for index, row in enumerate(chain([first.columns], rows)):
            sheet.write_row(index, 0, row)


def _write_array(path: Path, batches: Batches, count: int) -> None:
    with path.open("wb") as file:
        for index, array in enumerate(map(_as_array, batches)):
            if index == 0:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": (count, *array.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(array.tobytes())


def _as_array(batch: Tensor | pd.DataFrame) -> np.ndarray:
    if isinstance(batch, Tensor):
        # Neither NumPy nor Arrow takes every half-precision type.
        return batch.detach().to("cpu", torch.promote_types(batch.dtype, torch.float32)).numpy()
    for name, dtype in batch.dtypes.items():
        if dtype.kind not in "biuf":
            raise InputError(f'column "{name}" does not hold numbers, so no array can; write a .csv or .parquet file')
    return batch.to_numpy(np.float64, na_value=np.nan)
