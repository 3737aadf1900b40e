"""pandas' frames and series as the entries of a tree. Rows are taken by position, whatever the index says."""

import contextlib
from typing import Any

import numpy as np
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.foreign.from_arrow import check_distinct, from_arrow
from tdfunc.errors import blame
from tdfunc.keys import unravel_key
from tdfunc.leaves.column import Column
from tdfunc.leaves.flat_rows import ragged
from tdfunc.leaves.ragged import Ragged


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
    kinds = set(map(type, values))
    kind = kinds.pop() if len(kinds) == 1 else object
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        if issubclass(kind, (Tensor, np.ndarray)) and len({row.dtype for row in values if len(row)}) <= 1:
            return ragged(values)
        if issubclass(kind, (int, float, str, np.generic)):
            return from_arrow(pa.array(values))
        if kind is list and isinstance(rows := from_arrow(pa.array(values)), Ragged):
            return rows
    if kind is dict and all([row.keys() == values[0].keys() for row in values]) and set(map(type, values[0])) == {str}:
        return {key: _objects([row[key] for row in values], pa) for key in values[0]}
    return Column._from_flat([_without_arrays(value, pa) for value in values], (len(values),))


def from_series(series: Any) -> Any:
    """A series as an array or a leaf. NumPy's floats keep their NaNs, while other gaps make a column with `None`."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        values = series.to_numpy().view()
        with contextlib.suppress(ValueError):  # pandas hands out a read-only view even of memory that is writable
            values.flags.writeable = True
        return values
    pa = require("pyarrow", "pandas")
    if series.dtype != object:
        with contextlib.suppress(pa.ArrowException, TypeError):
            return from_arrow(pa.array(series))
    return _objects(
        [None if gap else value for gap, value in zip(series.isna(), series.astype(object), strict=True)], pa
    )


def _key(label: object) -> tuple[str, ...]:
    """A column's label as a key. The levels of a `MultiIndex` nest, and pandas pads the shorter ones with `""`."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple([str(part) for part in parts if part != ""]) or ("",)


def from_frame(frame: Any) -> dict[tuple[str, ...], Any]:
    """The columns of a frame, after the levels of its index that have a name and do not just repeat a column."""
    levels = [frame.index.get_level_values(i) for i, name in enumerate(frame.index.names) if name is not None]
    columns = [
        (level.name, level.to_series())
        for level in levels
        if level.name not in frame.columns or not level.to_series(frame.index).equals(frame[level.name])
    ] + list(frame.items())
    check_distinct([unravel_key(_key(label)) for label, _ in columns])
    entries = {}
    for label, series in columns:
        try:
            entries[_key(label)] = from_series(series)
        except Exception as error:
            blame(error, *_key(label))
            raise
    return entries
