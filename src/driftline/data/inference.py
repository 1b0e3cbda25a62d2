"""Deciding what kind each column of a data frame is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from driftline.data.columns import Category, Column, Matrix, Name, Number, Quantity, plain
from driftline.data.dates import date_column, date_form
from driftline.data.identifiers import numbers_identify, reason_to_omit
from driftline.data.limits import MOST_CATEGORIES, check_table_size
from driftline.errors import InputError

_MOST_DECIMALS = 10
_LEAST_VALUES_FOR_STEP = 12
_MOST_ROWS_TO_ORDER = 20_000


def infer_columns(
    frame: pd.DataFrame, kinds: Mapping[Any, str], keep_numbers: bool
) -> tuple[list[Column], list[tuple[Name, str]]]:
    """The columns to model, and the name of each other one with the reason why not."""
    check_table_size(*frame.shape, "data")
    if frame.columns.nlevels > 1:
        raise InputError("data has two header rows (a MultiIndex); give each column one name")
    if frame.columns.has_duplicates:
        raise InputError(f'two columns are named "{frame.columns[frame.columns.duplicated()][0]}"; rename one')
    if frame.empty:
        raise InputError(f"data has shape {frame.shape}; give at least one row and one column")
    for name in kinds.keys() - set(frame.columns):
        raise InputError(f'a kind is given for "{name}", which is not a column to model; check its spelling')

    found = {
        name: _infer(column_name(name), cells, kinds.get(name), keep_numbers or frame.shape[1] == 1)
        for name, cells in frame.items()
    }
    omitted = [(column_name(name), reason) for name, reason in found.items() if isinstance(reason, str)]
    if len(omitted) == len(found):
        raise InputError(
            f'no column is left to model, since "{omitted[0][0]}" is {omitted[0][1]}; give a kind for those to keep'
        )
    some = frame.iloc[:: -(-len(frame) // _MOST_ROWS_TO_ORDER)]
    measured = [column.measure(some[name]) for name, column in found.items() if isinstance(column, Quantity)]
    columns = [
        _coded(column, frame[name], some[name], measured) if isinstance(column, Category) else column
        for name, column in found.items()
        if not isinstance(column, str)
    ]
    return columns, omitted


def column_name(name: Any) -> Name:
    return int(name) if isinstance(name, int | np.integer) else str(name)


def _infer(name: Name, cells: "pd.Series[Any]", kind: str | None, keep_numbers: bool) -> Column | str:
    kind, _, form = (kind or "").partition(":")
    if kind not in ("", "number", "category", "date", "omit") or (form and kind != "date"):
        raise InputError(f'column "{name}" has the kind "{kind}"; choose number, category, date, date:FORMAT or omit')
    if kind == "omit":
        return "as asked"
    held = pd.api.types.infer_dtype(cells.dropna()) if cells.dtype == object else ""
    if kind == "category" or not cells.notna().any():
        return Category(name, str(cells.dtype))
    if held in ("date", "datetime") or cells.dtype.kind == "M":
        return _with_stand_in(date_column(name, cells, "date" if held == "date" else None), cells)
    if (
        kind == "number"
        or cells.dtype.kind in "biufm"
        or held in ("integer", "floating", "mixed-integer-float", "decimal")
    ):
        number = _number(name, cells)
        whole = number.decimals == 0 and not (kind or keep_numbers)
        identifies = whole and numbers_identify(name, number.measure(cells.dropna())[:, 0])
        return "an identifier" if identifies else _with_stand_in(number, cells)
    if cells.dtype.kind == "c":
        raise InputError(f'column "{name}" is complex; give real and imaginary parts as separate columns')
    if (held in ("mixed", "bytes") and not all(map(pd.api.types.is_scalar, cells))) or held == "bytes":
        return "nested or binary values"
    counts = cells.value_counts(sort=False)
    counts = counts[counts > 0]
    if cells.dtype != "category" and counts.index.inferred_type == "string":
        form = form or date_form(name, counts.index) or ""
    if form or kind == "date":
        return _with_stand_in(date_column(name, cells, form or "ISO8601"), cells)
    return reason_to_omit(name, counts) or Category(name, str(cells.dtype))


def _number(name: Name, cells: "pd.Series[Any]") -> Number:
    column = Number(name, str(cells.dtype) if cells.dtype.kind in "biufm" else "float64")
    values = column.measure(cells.dropna())[:, 0]
    given = np.float32 if str(cells.dtype).lower() in ("float16", "float32") else np.float64

    def holds(some: Matrix, decimals: int) -> bool:
        return bool((some.round(decimals).astype(given) == some).all())

    # With more digits than its type holds, any value would pass for a rounded one.
    digits = np.finfo(given).precision - np.log10(max(np.abs(values).max(), 1e-300))
    tried = range(int(np.clip(digits, 0, _MOST_DECIMALS)) + 1)
    decimals = next((d for d in tried if holds(values[:1000], d) and holds(values, d)), None)
    if decimals is None or digits < 0:
        return column
    units = (values * 10.0**decimals).round().astype(np.int64)
    step = int(np.gcd.reduce(units)) if len(np.unique(units[:10_000])) >= _LEAST_VALUES_FOR_STEP else 1
    return replace(column, decimals=decimals, step=step)


def _with_stand_in(column: Quantity, cells: "pd.Series[Any]") -> Quantity:
    if not cells.isna().any():
        return column
    return replace(column, stand_in=tuple(np.quantile(column.measure(cells.dropna()), 0.5, 0, method="lower").tolist()))


def _coded(column: Category, cells: "pd.Series[Any]", some: "pd.Series[Any]", measured: list[Matrix]) -> Category:
    places, distinct = pd.factorize(cells, use_na_sentinel=False)
    if len(distinct) > MOST_CATEGORIES:
        raise InputError(
            f'column "{column.name}" has {len(distinct):,} categories, and the limit is {MOST_CATEGORIES:,}; merge '
            'the rare ones, or give it the kind "omit"'
        )
    values, levels = [plain(value) for value in distinct], None
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = tuple(map(plain, cells.dtype.categories))
        column = replace(column, levels=levels, ordered=bool(cells.dtype.ordered))
    if column.ordered:
        order = np.argsort(pd.Categorical(distinct).codes)
    else:
        order = np.argsort(
            _likeness(pd.Index(distinct).get_indexer(pd.Index(some)), len(values), measured), stable=True
        )
    # Half the weight is spread evenly, which bounds the depth of the rarest.
    paths = _paths(np.bincount(places)[order] / len(places) + 1 / len(values))
    bits = max(1, *map(len, paths))
    codes = tuple(int(path.ljust(bits, "0"), 2) for path in paths)
    return replace(column, values=tuple(values[index] for index in order), codes=codes, bits=bits)


def _likeness(places: Any, count: int, measured: list[Matrix]) -> Matrix:
    """Each category's place on the axis along which their mean quantities differ most."""
    if not measured:
        return np.zeros(count)
    ranks = pd.DataFrame(np.hstack(measured)[:, :64]).rank(pct=True).fillna(0.5) - 0.5
    means = ranks.groupby(places).mean().reindex(range(count)).fillna(0).to_numpy()
    axis = np.linalg.eigh(means.T @ (means * np.bincount(places[places >= 0], minlength=count)[:, None]))[1][:, -1]
    return means @ axis * np.sign(axis[np.abs(axis).argmax()])


def _paths(weights: Matrix) -> list[str]:
    """The leaves of a tree that halves the weight at each branch, in their order."""
    if len(weights) == 1:
        return [""]
    cut = 1 + int(np.abs(2 * weights.cumsum()[:-1] - weights.sum()).argmin())
    return [bit + path for bit, half in (("0", weights[:cut]), ("1", weights[cut:])) for path in _paths(half)]
