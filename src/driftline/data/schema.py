"""The names and types of a data frame's columns, kept so that samples come back as a frame."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import numpy as np
from torch import Tensor

from driftline.errors import InputError
from driftline.tensors import as_rows

if TYPE_CHECKING:
    import pandas as pd


def is_frame(data: object) -> TypeGuard["pd.DataFrame"]:
    # Whoever holds a frame has imported pandas already; others need not wait for it.
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


@dataclass(frozen=True)
class Schema:
    names: tuple[str | int, ...]
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, frame: "pd.DataFrame") -> Self:
        for name, dtype in frame.dtypes.items():
            if dtype.kind not in "biuf":
                raise InputError(f'column "{name}" holds {dtype}, not numbers; convert it or leave it out')
        if frame.columns.has_duplicates:
            raise InputError(f'two columns are named "{frame.columns[frame.columns.duplicated()][0]}"; rename one')
        names = tuple(name if isinstance(name, int) else str(name) for name in frame.columns.tolist())
        return cls(names, tuple(map(str, frame.dtypes)))

    @classmethod
    def of_floats(cls, names: tuple[str | int, ...]) -> Self:
        return cls(names, ("float64",) * len(names))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(tuple(settings["names"]), tuple(settings["dtypes"]))

    def values(self, frame: "pd.DataFrame") -> np.ndarray:
        """The frame's numbers in float64, with the columns in this schema's order."""
        place = {name: index for index, name in enumerate(Schema.of(frame).names)}
        for name in self.names:
            if name not in place:
                raise InputError(f'the frame has no column "{name}"; the model needs {list(self.names)}')
        values = frame.iloc[:, [place[name] for name in self.names]].to_numpy(np.float64, na_value=np.nan)
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            raise InputError(
                f'column "{self.names[column]}", row {frame.index[row]}: the value is missing (NaN) or infinite; '
                "fill it in or drop the row"
            )
        return values

    def partial_values(self, frame: "pd.DataFrame") -> np.ndarray:
        """As :meth:`values`, with NaN for empty cells and absent columns."""
        return frame.reindex(columns=list(self.names)).to_numpy(np.float64, na_value=np.nan)

    def completed(self, frame: "pd.DataFrame", rows: Tensor) -> "pd.DataFrame":
        """The frame, with these rows' values in this schema's columns."""
        result = frame.copy()
        for name, column in self.frame(rows).items():
            result[name] = column.array
        return result

    def frame(self, rows: Tensor) -> "pd.DataFrame":
        import pandas as pd

        columns = {}
        for name, dtype, values in zip(self.names, self.dtypes, rows.detach().cpu().numpy().T, strict=True):
            kind = np.dtype(getattr(pd.api.types.pandas_dtype(dtype), "numpy_dtype", dtype))
            if kind.kind in "biu":
                # A value just past the type's range would wrap around.
                low, high = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
                values = values.round().clip(low, np.nextafter(high + 1.0, 0)).astype(kind if high > 1 else "u1")
            columns[name] = pd.Series(values).astype(pd.api.types.pandas_dtype(dtype))
        return pd.DataFrame(columns)


def rows_and_schema(data: object) -> tuple[Tensor, Schema | None]:
    """A data set as checked rows, with its schema if it came as a frame."""
    if not is_frame(data):
        return as_rows(data, "data"), None
    schema = Schema.of(data)
    return as_rows(schema.values(data), "data"), schema
