"""How a data frame's columns become coordinates, kept so that samples come back as such a frame."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

from driftline.data.columns import KINDS, Category, Column, Matrix, Name, Number, Quantity
from driftline.errors import InputError
from driftline.tensors import as_rows, with_tuples

if TYPE_CHECKING:
    import pandas as pd


def is_frame(data: object) -> TypeGuard["pd.DataFrame"]:
    # Whoever holds a frame has imported pandas already; others need not wait for it.
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


@dataclass(frozen=True)
class Schema:
    """``omitted`` has the name of each column that is not modelled, and the reason."""

    columns: tuple[Column, ...]
    omitted: tuple[tuple[Name, str], ...] = ()

    @classmethod
    def of(cls, frame: "pd.DataFrame", kinds: Mapping[Any, str] | None = None, keep_numbers: bool = False) -> Self:
        """``keep_numbers`` takes no column of numbers for an identifier."""
        from driftline.data.inference import infer_columns

        columns, omitted = infer_columns(frame, kinds or {}, keep_numbers)
        return cls(tuple(columns), tuple(omitted))

    @classmethod
    def of_floats(cls, names: tuple[Name, ...]) -> Self:
        return cls(tuple(Number(name, "float64") for name in names))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        if "names" in settings:  # Format 1 had only numbers.
            return cls(tuple(map(Number, settings["names"], settings["dtypes"])))
        columns = (KINDS[kind](**with_tuples(fields)) for kind, fields in settings["columns"])
        return cls(tuple(columns), tuple(map(tuple, settings["omitted"])))

    def settings(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in KINDS.items()}
        return {"columns": [(kinds[type(column)], asdict(column)) for column in self.columns], "omitted": self.omitted}

    @property
    def names(self) -> tuple[Name, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def coordinates(self) -> tuple[Name, ...]:
        """A name for each. A column of numbers with no empty cells is one coordinate, under its own name."""
        return tuple(
            f"{column.name}{part}" if part else column.name for column in self.columns for part in column.parts
        )

    @property
    def is_mixed(self) -> bool:
        return self.coordinates != self.names

    @property
    def gaps(self) -> Tensor | None:
        """For each coordinate, the index of the one that says whether its cell is empty, or -1."""
        marks = torch.full((len(self.coordinates),), -1)
        for column, span in self._spans():
            if isinstance(column, Quantity) and column.stand_in is not None:
                marks[span.start : span.stop - 1] = span.stop - 1
        return marks if (marks >= 0).any() else None

    def describe(self) -> list[str]:
        """A line for each column."""
        kept = [(column.name, column.describe() + ", some empty" * _has_empty_cells(column)) for column in self.columns]
        lines = kept + [(name, f"left out: {reason}") for name, reason in self.omitted]
        width = min(30, max(len(str(name)) for name, _ in lines))
        return [f"{name!s:{width}}  {kind}" for name, kind in lines]

    def values(self, frame: "pd.DataFrame") -> Matrix:
        """The frame's coordinates."""
        cells, values = self._cells(frame), np.empty((len(frame), len(self.coordinates)))
        for column, span in self._spans():
            if column.name not in cells:
                raise InputError(f'the frame has no column "{column.name}"; the model needs {list(self.names)}')
            values[:, span] = column.encode(cells[column.name])
        return values

    def partial_values(self, frame: "pd.DataFrame") -> Matrix:
        """As :meth:`values`, with NaN for empty cells and absent columns, which are to be given values."""
        cells, values = self._cells(frame), np.full((len(frame), len(self.coordinates)), np.nan)
        if not cells.keys() & set(self.names):
            raise InputError(f"the frame has none of the model's columns; give some of {list(self.names)}")
        for column, span in self._spans():
            if column.name in cells:
                filled = cells[column.name].notna().to_numpy()
                values[filled, span] = column.encode(cells[column.name][filled])
        if (gaps := self.gaps) is not None:
            values[:, gaps[gaps >= 0].numpy()] = 0
        return values

    def frame(self, rows: Tensor) -> "pd.DataFrame":
        import pandas as pd

        values = rows.detach().to("cpu", torch.float64).numpy()
        return pd.DataFrame({column.name: column.decode(values[:, span]) for column, span in self._spans()})

    def completed(self, frame: "pd.DataFrame", rows: Tensor) -> "pd.DataFrame":
        """The frame, with these rows' values in its empty cells and in the columns that it lacks."""
        result, cells = frame.copy(), self._cells(frame)
        for name, column in self.frame(rows).items():
            column.index = frame.index
            if name not in cells or cells[name].isna().all():
                result[name] = column
            elif cells[name].isna().any():
                own = cells[name].astype(object) if cells[name].dtype == "category" else cells[name]
                result[cells[name].name] = own.where(own.notna().to_numpy(), column.to_numpy()).astype(column.dtype)
        return result

    def _spans(self) -> Iterator[tuple[Column, slice]]:
        start = 0
        for column in self.columns:
            yield column, slice(start, start := start + len(column.parts))

    def _cells(self, frame: "pd.DataFrame") -> dict[Any, "pd.Series[Any]"]:
        """Its columns, under this schema's names."""
        if frame.columns.has_duplicates:
            raise InputError(f'two columns are named "{frame.columns[frame.columns.duplicated()][0]}"; rename one')
        names = {str(name): name for name in self.names}
        return {names.get(str(name), name): cells for name, cells in frame.items()}


def _has_empty_cells(column: Column) -> bool:
    if isinstance(column, Category):
        return None in column.values and len(column.values) > 1
    return isinstance(column, Quantity) and column.stand_in is not None


def rows_and_schema(
    data: object, kinds: Mapping[Any, str] | Schema | None = None, keep_numbers: bool = True
) -> tuple[Tensor, Schema | None]:
    """A data set as checked rows, with its schema if it came as a frame."""
    if not is_frame(data):
        return as_rows(data, "data"), None
    schema = kinds if isinstance(kinds, Schema) else Schema.of(data, kinds, keep_numbers)
    return as_rows(schema.values(data), "data"), schema
