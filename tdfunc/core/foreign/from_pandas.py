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
from tdfunc.leaves.lists import ragged


def _objects(series: Any, pa: Any) -> Any:
    """A series of Python objects. What Arrow has no one type for stays as it is, in a column."""
    gaps, values = series.isna().to_numpy(), series.to_numpy()
    if not gaps.any() and len(values) and all([isinstance(value, (Tensor, np.ndarray)) for value in values]):
        with contextlib.suppress(TypeError, ValueError):
            return ragged(values)
    kinds = set(map(type, values[~gaps]))
    if len(kinds) == 1 and not gaps.any() and issubclass(kinds.pop(), (int, float, str, list, dict, np.generic)):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return from_arrow(pa.array(values))
    return Column._from_flat([None if gap else value for gap, value in zip(gaps, values, strict=True)], values.shape)


def from_series(series: Any) -> Any:
    """A series as an array or a leaf. NumPy's floats keep their NaNs, while other gaps make a column with `None`."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":
        values = series.to_numpy().view()
        with contextlib.suppress(ValueError):  # pandas hands out a read-only view even of memory that is writable
            values.flags.writeable = True
        return values
    pa = require("pyarrow", "pandas")
    if series.dtype != object:
        array = None
        with contextlib.suppress(pa.ArrowException, TypeError):
            array = pa.array(series)
        if array is not None and "extension<pandas." not in str(array.type):  # periods and intervals stay objects
            return from_arrow(array)
    return _objects(series.astype(object), pa)


def _key(label: object) -> tuple[str, ...]:
    """A column's label as a key. The levels of a `MultiIndex` nest, and pandas pads the shorter ones with `""`."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple([str(part) for part in parts if part != ""]) or ("",)


def from_frame(frame: Any) -> dict[tuple[str, ...], Any]:
    """The columns of a frame, after the levels of its index that have a name of their own."""
    named = [(i, name) for i, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
    columns = [(name, frame.index.get_level_values(i).to_series()) for i, name in named] + list(frame.items())
    check_distinct([unravel_key(_key(label)) for label, _ in columns])
    entries = {}
    for label, series in columns:
        try:
            entries[_key(label)] = from_series(series)
        except Exception as error:
            blame(error, *_key(label))
            raise
    return entries
