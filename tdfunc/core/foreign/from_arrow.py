"""Arrow tables and arrays as the entries of a tree."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.errors import KeyMismatchError, blame
from tdfunc.leaves.blocks import FlatTable
from tdfunc.leaves.coded import Table
from tdfunc.leaves.column import Column
from tdfunc.leaves.entry import move
from tdfunc.leaves.ragged import Ragged
from tdfunc.typing import Shape


def check_distinct(names: Iterable[object]) -> None:
    """Refuse columns that share a name, of which a tree would keep only one."""
    seen = set()
    for name in names:
        if name in seen:
            raise KeyMismatchError(f"two columns are named {name!r}. Rename or drop one of them.")
        seen.add(name)


def _fields(names: list[str], arrays: Iterable[Any]) -> dict[str, Any]:
    check_distinct(names)
    entries = {}
    for name, array in zip(names, arrays, strict=True):
        try:
            entries[name] = from_arrow(array)
        except Exception as error:
            blame(error, name)
            raise
    return entries


def _numbers(array: Any) -> Tensor:
    """The same memory if it may be written, which a mapped file may not."""
    values, buffer = array.to_numpy(zero_copy_only=False), array.buffers()[1]
    if len(values) and values.dtype != bool and buffer.is_mutable:
        return torch.from_numpy(np.frombuffer(buffer, values.dtype, len(values), array.offset * values.itemsize))
    return torch.from_numpy(values.copy())


def _strings(array: Any, pa: Any) -> Column:
    if not len(array):
        return Column._from_flat([], (0,))
    array = array.cast(pa.large_string())
    _, ends, text = array.buffers()
    offsets = np.frombuffer(ends, np.int64, len(array) + 1, 8 * array.offset)
    utf8 = np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]].copy()
    return Column._of(torch.arange(len(array), device="cpu"), Table((), (utf8, offsets - offsets[0])))


def _unflattened(entry: Any, shape: Shape) -> Any:
    """An entry whose first dim has become `shape`."""
    if isinstance(entry, dict):
        return {key: _unflattened(value, shape) for key, value in entry.items()}
    return move(entry, lambda x: x.reshape(shape + x.shape[1:]), (len(entry),), shape)


def _shaped(array: Any, pa: Any) -> Any:
    """An extension type that declares one shape for all rows: Arrow's own tensors, or Hugging Face's `Array2D`."""
    shape, values = tuple(array.type.shape), array.storage
    order = getattr(array.type, "permutation", None)
    while pa.types.is_nested(values.type):
        values = values.flatten()
    entry = _unflattened(from_arrow(values), (len(array), *shape))
    return entry.permute(0, *[dim + 1 for dim in order]) if order and isinstance(entry, Tensor) else entry


def _whole(chunks: Any, pa: Any) -> Any:
    """One array. Strings and lists get 64-bit offsets, since all chunks together may be too long for 32 bits."""
    if chunks.num_chunks == 1:
        return chunks.chunk(0)
    if pa.types.is_string(chunks.type):
        chunks = chunks.cast(pa.large_string())
    elif pa.types.is_list(chunks.type):
        chunks = chunks.cast(pa.large_list(chunks.type.value_type))
    return chunks.combine_chunks()


def _is_numeric(kind: Any, types: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def from_arrow(array: Any) -> Any:
    """A table or struct as a dict, numbers as a tensor, lists of numbers as ragged rows, and the rest as a column."""
    pa = require("pyarrow", "arrow")
    types = pa.types
    if isinstance(array, (pa.Table, pa.RecordBatch)):
        return _fields(array.schema.names, array.columns)
    if isinstance(array, pa.ChunkedArray):
        array = _whole(array, pa)
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type == pa.time64("ns"):
        array = array.cast(pa.time64("us"))  # raises, where Python's `time` would silently drop the nanoseconds
    kind = array.type
    if getattr(kind, "extension_name", "").startswith("pandas."):  # Arrow would give a period as its serial number
        series = array.to_pandas()
        return Column._from_flat(list(series.astype(object).where(series.notna(), None)), (len(array),))
    if array.null_count:
        pass  # a gap is no number, and NaN in its place would round large integers
    elif isinstance(kind, pa.BaseExtensionType):
        if None not in getattr(kind, "shape", [None]):
            return _shaped(array, pa)
    elif _is_numeric(kind, types):
        return _numbers(array)
    elif types.is_string(kind) or types.is_large_string(kind):
        return _strings(array, pa)
    elif types.is_struct(kind):
        return _fields([field.name for field in kind], array.flatten())
    elif types.is_fixed_size_list(kind):
        return _unflattened(from_arrow(array.flatten()), (len(array), kind.list_size))
    elif types.is_list(kind) or types.is_large_list(kind):
        inner = kind.value_type
        while types.is_fixed_size_list(inner):
            inner = inner.value_type
        if _is_numeric(inner, types) and isinstance(values := from_arrow(array.flatten()), Tensor):
            offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
            return Ragged._from_flat(FlatTable(values, torch.from_numpy(offsets - offsets[0])), (len(array),))
    return Column._from_flat(array.to_pylist(), (len(array),))
