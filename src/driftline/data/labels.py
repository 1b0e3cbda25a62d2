"""The classes of labelled data."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from driftline.data.columns import Value, plain, typed
from driftline.data.limits import MOST_CATEGORIES
from driftline.data.schema import is_frame
from driftline.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Labels:
    """Each class's value and its share of the data. Inside the library a label is its index in ``values``.

    Attributes:
        column: If they were a data frame's column: its name, its place, and its dtype.
    """

    values: tuple[Value, ...]
    shares: tuple[float, ...]
    column: tuple[str | int, int, str] | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(
            tuple(settings["values"]), tuple(settings["shares"]), settings["column"] and tuple(settings["column"])
        )

    def __len__(self) -> int:
        return len(self.values)

    def indices(self, label: object, unknown: int | None = None) -> Tensor:
        """Of one label, or of several. Text stands for the value that prints as it.

        Args:
            unknown: The index for a label that is not among these, in place of an error.
        """
        listed = label.tolist() if hasattr(label, "tolist") else label
        wanted = listed if isinstance(listed, Sequence) and not isinstance(listed, str) else [listed]
        places = {str(value): index for index, value in enumerate(self.values)}
        by_value = {value: index for index, value in enumerate(self.values)}
        found = []
        for value in map(plain, wanted):
            if (index := by_value.get(value, places.get(str(value), unknown))) is None:
                likely = difflib.get_close_matches(str(value), places, n=1)
                known = ", ".join(list(places)[:20]) + (", ..." if len(places) > 20 else "")
                remedy = f'did you mean "{likely[0]}"?' if likely else f"choose from {known}"
                raise InputError(f'the model has no label "{value}"; {remedy}')
            found.append(index)
        if not found:
            raise InputError("label is empty; give one label, or one for each row")
        return torch.tensor(found)

    def drawn(self, uniform: Tensor) -> Tensor:
        """Indices in proportion to the shares, from uniform numbers in [0, 1)."""
        totals = uniform.new_tensor(self.shares).cumsum(0)
        return torch.searchsorted(totals, uniform * totals[-1], right=True).clamp(max=len(self) - 1)

    def attach(self, frame: "pd.DataFrame", indices: Tensor | None) -> "pd.DataFrame":
        """Put the labels' column, if they were one, back in its place."""
        if self.column is not None and indices is not None:
            name, place, dtype = self.column
            values = typed(self.values, dtype)
            frame.insert(min(place, frame.shape[1]), name, values.array[indices.cpu().numpy()])
        return frame


@dataclass(frozen=True)
class LabelColumn:
    """Labels as a user gave them, one for each row, or ``None``."""

    labels: object
    column: tuple[str | int, int, str] | None = None

    def classes(self, count: int, weights: Tensor | None = None) -> tuple[Labels | None, Tensor | None]:
        """Their classes, and each row's index. Missing labels are the class ``None``."""
        if (labels := self.labels) is None:
            return None, None
        import pandas as pd

        array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if array.shape != (count,):
            raise InputError(f"labels has shape {array.shape}; give one for each row, ({count},)")
        codes, distinct = pd.factorize(array, sort=True, use_na_sentinel=False)
        if len(distinct) > MOST_CATEGORIES or len(distinct) == count > 100:
            raise InputError(
                f"labels has {len(distinct):,} different values in {count:,} rows; give classes that rows share, "
                f"{MOST_CATEGORIES:,} at most"
            )
        values = tuple(map(plain, distinct))
        totals = np.bincount(codes, None if weights is None else weights.detach().cpu().numpy())
        return Labels(values, tuple((totals / totals.sum()).tolist()), self.column), torch.from_numpy(codes)


def without_label_column(data: Any, labels: object) -> tuple[Any, LabelColumn]:
    """``labels`` may name a column of a data frame, which is then taken out of it."""
    if not isinstance(labels, str | int):
        return data, LabelColumn(labels)
    names: list[Any] = list(data.columns) if is_frame(data) else []
    if names.count(labels) != 1:
        raise InputError(f'labels is "{labels}", which names no column of data; give a name, or a label for each row')
    place = names.index(labels)
    return data.drop(columns=labels), LabelColumn(data[labels], (labels, place, str(data[labels].dtype)))
