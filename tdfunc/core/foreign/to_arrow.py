"""A tree as an Arrow table or a pandas frame."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import blame
from tdfunc.leaves.column import Column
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


def python_values(values: list[Any], pa: Any) -> Any:
    """Python values as an Arrow array. Arrow's guess of their type may round times, or turn text into bytes."""
    try:
        array = pa.array(values)
        if (pa.types.is_timestamp(kind := array.type) or pa.types.is_duration(kind)) and array.to_pylist() != values:
            array = pa.array(values, pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ns"))
        if not _is_kept(values, array.to_pylist()):
            raise pa.ArrowInvalid(f"as {array.type} some would change")
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise TypeError(
            f"Arrow has no one type for these values ({error}). Convert them, or exclude this key."
        ) from None
    return array


def _column(column: Column, pa: Any) -> Any:
    if (found := text_of(column)) is None:
        return python_values(column._flat(), pa)
    text, offsets = found
    strings = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        raise TypeError("Arrow cannot hold a string with a lone surrogate. Replace it, or exclude this key.") from None
    return strings if len(text) > _MAX_32_BITS else strings.cast(pa.string())


def _array(entry: Any, rows: int, pa: Any) -> Any:
    if isinstance(entry, Node):
        arrays = _arrays(entry, rows, pa)
        return pa.StructArray.from_arrays(list(arrays.values()), list(arrays)) if arrays else pa.repeat({}, rows)
    if isinstance(entry, Constant):
        return pa.repeat(python_values([entry.data], pa)[0], rows)
    if isinstance(entry, Column):
        return _nested(_column(entry, pa), tuple(entry.shape), pa)
    if is_dense(entry):
        return _numbers(entry, pa)
    flat, shape = flat_rows(entry)
    offsets, values = flat.bounds.numpy(), _numbers(flat.values, pa)
    if offsets[-1] > _MAX_32_BITS:
        return _nested(pa.LargeListArray.from_arrays(offsets, values), shape, pa)
    return _nested(pa.ListArray.from_arrays(offsets.astype(np.int32), values), shape, pa)


def _arrays(node: Node, rows: int, pa: Any) -> dict[str, Any]:
    arrays = {}
    for key, entry in entries_of(node).items():
        try:
            arrays[key] = _array(entry, rows, pa)
        except Exception as error:
            blame(error, key)
            raise
    return arrays


def to_arrow(tree: Node, extra: str = "arrow") -> Any:
    """`Tree.to_arrow`."""
    pa = require("pyarrow", extra)
    if not batch_of(tree):
        raise ValueError("a table has rows, and this tree has no batch dim. Give it a batch size, or use tree[None].")
    return pa.table(_arrays(tree, batch_of(tree)[0], pa))


def to_pandas(tree: Node, separator: str | None = None) -> Any:
    """`Tree.to_pandas`. Children and feature dims keep Arrow's types, so that `freeze` gives them back as they were."""
    pandas, pa = require("pandas", "pandas"), require("pyarrow", "pandas")

    def kept(kind: Any) -> Any:
        inner = kind.value_type if pa.types.is_list(kind) or pa.types.is_large_list(kind) else kind
        return pandas.ArrowDtype(kind) if pa.types.is_nested(inner) else None

    table = to_arrow(tree if separator is None else tree.flatten_keys(separator), "pandas")  # type: ignore[attr-defined]
    frame = table.to_pandas(types_mapper=kept)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and not pa.types.is_temporal(column.type):  # pandas would turn a gap into NaN
            frame[name] = pandas.Series(column.to_pylist(), dtype=object)
    return frame
