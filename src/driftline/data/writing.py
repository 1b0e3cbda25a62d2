"""Writing samples to CSV, TSV and .npy files, a batch at a time."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor

from driftline.data.layout import default_names, guarded
from driftline.files import replacing
from driftline.tensors import flat


def write_table(path: Path, batches: Iterable[Tensor | pd.DataFrame], separator: str) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    with replacing(path) as draft, draft.open("wb") as file:
        for index, batch in enumerate(batches):
            if isinstance(batch, Tensor):
                columns, names = list(_as_array(flat(batch)).T), default_names(flat(batch).shape[1])
            else:
                columns, names = [column for _, column in batch.items()], [guarded(str(name)) for name in batch]
            if index == 0:
                # Arrow would quote every name.
                header = io.StringIO()
                csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
                file.write(header.getvalue().encode())
            pyarrow.csv.write_csv(pa.table(columns, names=names), file, options)


def write_array(path: Path, batches: Iterable[Tensor | pd.DataFrame], count: int) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        for index, array in enumerate(map(_as_array, batches)):
            if index == 0:
                header = {
                    "descr": array.dtype.str,
                    "fortran_order": False,
                    "shape": (count, *array.shape[1:]),
                }
                np.lib.format.write_array_header_1_0(file, header)
            file.write(array.tobytes())


def _as_array(batch: Tensor | pd.DataFrame) -> np.ndarray:
    if not isinstance(batch, Tensor):
        return batch.to_numpy()
    # Neither NumPy nor Arrow takes every half-precision type.
    return batch.detach().to("cpu", torch.promote_types(batch.dtype, torch.float32)).numpy()
