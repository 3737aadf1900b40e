"""pandas' frames and series as the entries of a tree, and back. Most columns go by way of Arrow."""

import contextlib
import datetime
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.foreign.arrow_tables import (
    UNNAMED_INDEX,
    arrow_array,
    as_index,
    by_key,
    check_distinct,
    from_arrow,
    portable,
    rows_of,
)
from tdfunc.core.node import Node
from tdfunc.errors import blame
from tdfunc.keys import unravel_key
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.column_types import Categories, Integers
from tdfunc.leaves.flat_rows import end_to_end, ragged, rows_from_flat
from tdfunc.leaves.ragged import Ragged, is_dense


def _without_arrays(value: Any, pa: Any) -> Any:
    """A cell with lists in place of the NumPy arrays that pandas makes of a file's lists."""
    if isinstance(value, np.ndarray) and value.ndim:
        if value.ndim == 1 and value.dtype != object:
            return pa.array(value).to_pylist() if value.dtype.kind in "mM" else value.tolist()
        value = list(value)
    if type(value) is dict:
        return {key: _without_arrays(item, pa) for key, item in value.items()}
    return [_without_arrays(item, pa) for item in value] if type(value) is list else value


def _objects(values: list[Any], pa: Any) -> Any:
    """Python objects as numbers, ragged rows or a child, if that changes none of them, and otherwise as a column.

    Arrow's own guess is not trusted beyond numbers: in a list it turns a time into a date, or text into bytes.
    """
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    kind = kinds.pop() if len(kinds) == 1 else float if kinds == {int, float} else object
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        if issubclass(kind, (Tensor, np.ndarray)) and len({row.dtype for row in present if len(row)}) <= 1:
            rows = ragged([present[0][:0] if row is None else row for row in values])
            gaps = torch.tensor([row is None for row in values], device="cpu")
            return rows_from_flat(end_to_end(rows), (len(values),), gaps)
        if issubclass(kind, (int, float, str, np.generic)) or kind is datetime.date:
            return from_arrow(pa.array(values))
        if kind is list and isinstance(rows := from_arrow(pa.array(values)), Ragged):
            return rows
    if kind is dict and all([row.keys() == present[0].keys() for row in present]):
        if set(map(type, present[0])) == {str}:
            return {key: _objects([row and row[key] for row in values], pa) for key in present[0]}
    return Column._from_flat([_without_arrays(value, pa) for value in values], (len(values),))


def from_series(series: Any) -> Any:
    """A copy of the values of a series, in their order, as an array or a leaf."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        return series.to_numpy(copy=True)  # its memory may be that of other columns and frames too
    pa, pandas = require("pyarrow", "pandas"), require("pandas", "pandas")
    if isinstance(series.dtype, pandas.SparseDtype):
        return from_series(series.sparse.to_dense())
    if series.dtype != object:
        with contextlib.suppress(pa.ArrowException, TypeError):
            entry = from_arrow(pa.array(series), nullable=True)
            if isinstance(entry, TypedColumn) and isinstance(series.dtype, pandas.ArrowDtype):
                return entry._with(entry._codes, entry._type.but(arrow=True))
            return entry
    return _objects(
        [None if gap else value for gap, value in zip(series.isna(), series.astype(object), strict=True)], pa
    )


def _key(label: object) -> tuple[str, ...]:
    """A column's label as a key. The levels of a `MultiIndex` nest, and pandas pads the shorter ones with `""`."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple([str(part) for part in parts if part != ""]) or ("",)


def _index_columns(frame: Any) -> dict[str, Any]:
    """The levels of a frame's index, unless they only count the rows or repeat a column."""
    index, pandas = frame.index, require("pandas", "pandas")
    if index.names == [None] and (isinstance(index, pandas.RangeIndex) or _counts_rows(index)):
        return {}
    levels = [index.get_level_values(i) for i in range(index.nlevels)]
    return {
        f"__index_level_{i}__" if level.name is None else level.name: level.to_series()
        for i, level in enumerate(levels)
        if level.name not in frame.columns or not level.to_series(index).equals(frame[level.name])
    }


def _counts_rows(index: Any) -> bool:
    return bool(index.dtype == np.int64 and np.array_equal(index, np.arange(len(index))))


def from_frame(frame: Any) -> dict[tuple[str, ...], Any]:
    """The columns of a frame, after the levels of its index."""
    check_distinct([name for name in frame.index.names if name is not None])
    index = _index_columns(frame)
    columns = [*index.items(), *frame.items()]
    check_distinct([unravel_key(_key(label)) for label, _ in columns])
    entries = {}
    for label, series in columns:
        try:
            entry = from_series(series)
        except Exception as error:
            blame(error, *_key(label))
            raise
        if label in index and series.name is None:
            entry = as_index(torch.from_numpy(entry) if isinstance(entry, np.ndarray) else entry)
        entries[_key(label)] = entry
    return entries


def _series(entry: Any, rows: int, pa: Any, pandas: Any) -> Any:
    """Children and feature dims keep Arrow's types, so that `freeze` gives them back as they were."""
    if type(entry) is Column and len(entry.shape) == 1 and not entry._table.is_text:
        values = entry._flat()
        if set(map(type, values)) - {type(None)} != {str}:
            series = pandas.Series(np.fromiter(values, object, rows), dtype=object)
            return series if any([value is None for value in values]) else series.infer_objects()
    if is_dense(entry) and entry.ndim == 1:
        return pandas.Series(portable(entry), copy=True)
    array = arrow_array(entry, rows, pa)
    inner = array.type.value_type if pa.types.is_list(array.type) or pa.types.is_large_list(array.type) else array.type
    if pa.types.is_nested(inner) or (isinstance(entry, TypedColumn) and entry._type.arrow):
        return pandas.Series(array, dtype=pandas.ArrowDtype(array.type))
    if isinstance(entry, TypedColumn) and entry._is(Categories):
        labels = _series(entry._type.labels, len(entry._type.labels), pa, pandas)
        labels = labels.astype(getattr(labels.dtype, "numpy_dtype", labels.dtype))
        return pandas.Series(pandas.Categorical.from_codes(entry._codes.numpy(), labels, entry._type.ordered))
    if isinstance(entry, TypedColumn) and entry._is(Integers) and (not entry._type.index or array.null_count):
        return array.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(str(entry._type)))
    return array.to_pandas()


def to_pandas(tree: Node, separator: str | None = None) -> Any:
    """`Tree.to_pandas`."""
    pandas, pa = require("pandas", "pandas"), require("pyarrow", "pandas")
    flat = tree if separator is None else tree.flatten_keys(separator)  # type: ignore[attr-defined]
    rows = rows_of(tree)
    columns = by_key(flat, lambda entry: _series(entry, rows, pa, pandas))
    frame = pandas.DataFrame(columns, pandas.RangeIndex(rows), copy=False)
    levels = sorted(filter(UNNAMED_INDEX.fullmatch, columns))
    return frame.set_index(levels).rename_axis([None] * len(levels)) if levels else frame
