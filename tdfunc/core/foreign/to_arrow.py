"""A tree as an Arrow table or a pandas frame."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.foreign.from_arrow import UNNAMED_INDEX
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import blame
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.column_types import Categories, Integers
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.flat_rows import flat_rows, text_of
from tdfunc.leaves.ragged import is_dense
from tdfunc.typing import Shape

_MAX_32_BITS = (1 << 31) - 1


def portable(tensor: Tensor) -> np.ndarray:
    """A tensor as a NumPy array. Floats that NumPy lacks, such as `bfloat16`, are widened, which loses nothing."""
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.dtype == torch.bfloat16 or str(tensor.dtype).startswith("torch.float8"):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _nested(array: Any, shape: Shape, pa: Any) -> Any:
    """A flat array with its further dims as lists of fixed size."""
    for dim in range(len(shape) - 1, 0, -1):
        kind = pa.list_(array.type, shape[dim])
        array = pa.Array.from_buffers(kind, math.prod(shape[:dim]), [None], children=[array])
    return array


def _numbers(tensor: Tensor, pa: Any) -> Any:
    if tensor.is_complex():
        raise TypeError("Arrow has no complex numbers. Convert them with torch.view_as_real.")
    return _nested(pa.array(portable(tensor).reshape(-1)), tuple(tensor.shape), pa)


def _is_kept(value: Any, back: Any) -> bool:
    """Whether Arrow gave a value back, but for lists in place of tuples and `None` for the keys that a dict lacks."""
    if isinstance(value, dict):
        return all([_is_kept(item, back.get(key)) for key, item in value.items()])
    if isinstance(value, (list, tuple, set, np.ndarray)):
        return all(map(_is_kept, value, back))
    return bool(value == back or value != value)


def _as_pandas_array(values: list[Any]) -> Any:
    """Arrow takes pandas' intervals and periods only as a whole array."""
    names = {kind.__name__ for kind in set(map(type, values))} - {"NoneType"}
    return require("pandas", "pandas").array(values) if names in ({"Interval"}, {"Period"}) else values


def python_values(values: list[Any], pa: Any) -> Any:
    """Python values as an Arrow array. Arrow's guess of their type may round times, or turn text into bytes."""
    try:
        array = pa.array(_as_pandas_array(values))
        if isinstance(array.type, pa.BaseExtensionType):
            return array
        if (pa.types.is_timestamp(kind := array.type) or pa.types.is_duration(kind)) and array.to_pylist() != values:
            array = pa.array(values, pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ns"))
        if not _is_kept(values, array.to_pylist()):
            raise pa.ArrowInvalid(f"as {array.type} some would change")
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise TypeError(
            f"Arrow has no one type for these values ({error}). Convert them, or exclude this key."
        ) from None
    return array


def _typed(column: TypedColumn, pa: Any) -> Any:
    kind, gaps = column._type, column.isna().numpy().ravel()
    values = column.to_tensor(gap=0).numpy().ravel()
    if isinstance(kind, Integers):
        return pa.array(values, mask=gaps)
    if isinstance(kind, Categories):
        kind.checked(column._codes.numpy())
        indices, labels = pa.array(values.astype(np.int32), mask=gaps), _column(kind.labels, pa)
        return pa.DictionaryArray.from_arrays(indices, labels, ordered=kind.ordered)
    if kind.kind == "period":
        pandas = require("pandas", "pandas")
        return pa.array(pandas.arrays.PeriodArray(column._codes.numpy().ravel(), pandas.PeriodDtype(kind.unit)))
    if kind.kind == "date":
        target = pa.date32()
    elif kind.kind == "time":
        target = pa.time32(kind.unit) if kind.unit in ("s", "ms") else pa.time64(kind.unit)
    else:
        target = pa.duration(kind.unit) if kind.kind == "duration" else pa.timestamp(kind.unit, kind.zone or None)
    return pa.array(values, mask=gaps).cast(pa.int32() if target.bit_width == 32 else pa.int64()).view(target)


def _column(column: Column, pa: Any) -> Any:
    if isinstance(column, TypedColumn):
        return _typed(column, pa)
    if (found := text_of(column)) is None:
        return python_values(column._flat(), pa)
    text, offsets, gaps = found
    valid = pa.array(~gaps).buffers()[1] if gaps.any() else None
    strings = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text), valid)
    if valid is not None:  # a copy, without the bytes that stood for the gaps
        strings = strings.take(pa.array(np.arange(len(gaps)), mask=gaps))
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        raise TypeError("Arrow cannot hold a string with a lone surrogate. Replace it, or exclude this key.") from None
    return strings if len(text) > _MAX_32_BITS else strings.cast(pa.string())


def _array(entry: Any, rows: int, pa: Any) -> Any:
    if isinstance(entry, Node):
        arrays = _by_key(entry, lambda part: _array(part, rows, pa))
        return pa.StructArray.from_arrays(list(arrays.values()), list(arrays)) if arrays else pa.repeat({}, rows)
    if isinstance(entry, Constant):
        return pa.repeat(python_values([entry.data], pa)[0], rows)
    if isinstance(entry, Column):
        return _nested(_column(entry, pa), tuple(entry.shape), pa)
    if is_dense(entry):
        return _numbers(entry, pa)
    flat, shape, gaps = flat_rows(entry)
    mask = None if gaps is None else pa.array(gaps.numpy())
    offsets, values = flat.bounds.numpy(), _numbers(flat.values, pa)
    if offsets[-1] > _MAX_32_BITS:
        return _nested(pa.LargeListArray.from_arrays(offsets, values, mask=mask), shape, pa)
    return _nested(pa.ListArray.from_arrays(offsets.astype(np.int32), values, mask=mask), shape, pa)


def _by_key(node: Node, convert: Callable[[Any], Any]) -> dict[str, Any]:
    converted = {}
    for key, entry in entries_of(node).items():
        try:
            converted[key] = convert(entry)
        except Exception as error:
            blame(error, key)
            raise
    return converted


def _rows(tree: Node) -> int:
    if not batch_of(tree):
        raise ValueError("a table has rows, and this tree has no batch dim. Give it a batch size, or use tree[None].")
    return batch_of(tree)[0]


def to_arrow(tree: Node) -> Any:
    """`Tree.to_arrow`."""
    pa, rows = require("pyarrow", "arrow"), _rows(tree)
    return pa.table(_by_key(tree, lambda entry: _array(entry, rows, pa)))


def _series(entry: Any, rows: int, pa: Any, pandas: Any) -> Any:
    """Children and feature dims keep Arrow's types, so that `freeze` gives them back as they were."""
    if type(entry) is Column and len(entry.shape) == 1 and not entry._table.is_text:
        values = entry._flat()
        if set(map(type, values)) - {type(None)} != {str}:
            series = pandas.Series(np.fromiter(values, object, rows), dtype=object)
            return series if any([value is None for value in values]) else series.infer_objects()
    if is_dense(entry) and entry.ndim == 1:
        return pandas.Series(portable(entry), copy=True)
    array = _array(entry, rows, pa)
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
    rows = _rows(tree)
    columns = _by_key(flat, lambda entry: _series(entry, rows, pa, pandas))
    frame = pandas.DataFrame(columns, pandas.RangeIndex(rows), copy=False)
    levels = sorted(filter(UNNAMED_INDEX.fullmatch, columns))
    return frame.set_index(levels).rename_axis([None] * len(levels)) if levels else frame
