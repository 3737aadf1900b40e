"""The tables of Arrow and pandas as the entries of a tree, and back. Most of pandas' columns go by way of Arrow."""

import contextlib
import datetime
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, by_key, entries_of
from tdfunc.errors import KeyMismatchError, blame
from tdfunc.keys import unravel_key
from tdfunc.leaves.coded import GAP_TEXT, Table, offsets_of
from tdfunc.leaves.column import Categories, Column, Integers, Times, TypedColumn, with_gaps
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import move
from tdfunc.leaves.flat_rows import end_to_end, flat_rows, is_whole_numbers, ragged, rows_from_flat, text_of
from tdfunc.leaves.ragged import FlatTable, Ragged, is_dense
from tdfunc.typing import Shape

#: The name that Arrow gives to a level of a pandas index that has none. A tree has it under the same key.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
#: The dtypes of pandas' integers and booleans that may have gaps.
_NULLABLE = re.compile(r"U?Int\d+|boolean|(u?int\d+|bool)\[pyarrow\]")
_MAX_32_BITS = (1 << 31) - 1


# From Arrow to a tree.


def _check_distinct(names: Iterable[object]) -> None:
    """Refuse columns that share a name, of which a tree would keep only one."""
    seen = set()
    for name in names:
        if name in seen:
            raise KeyMismatchError(f"two columns are named {name!r}. Rename or drop one of them.")
        seen.add(name)


def _fields(names: list[str], arrays: Iterable[Any], nullable: Collection[str] = ()) -> dict[str, Any]:
    _check_distinct(names)
    columns = {name: (array, name in nullable) for name, array in zip(names, arrays, strict=True)}
    return by_key(columns, lambda column: from_arrow(*column))


def _gaps(array: Any) -> Tensor:
    return torch.from_numpy(array.is_null().to_numpy(zero_copy_only=False))


def _filled(array: Any, pa: Any) -> Tensor:
    """A copy of numbers, with NaN or zeros in the gaps. Arrow's memory may be that of other columns too."""
    if array.null_count and not pa.types.is_floating(array.type):
        array = array.fill_null(pa.scalar(0).cast(array.type))
    return torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))


def _strings(array: Any, pa: Any) -> Column:
    if not len(array):
        return Column._from_flat([], (0,))
    _, ends, text = array.cast(pa.large_binary()).fill_null(GAP_TEXT).buffers() if array.null_count else array.buffers()
    offsets = np.frombuffer(ends, np.int64, len(array) + 1, 0 if array.null_count else 8 * array.offset)
    utf8 = np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]].copy()
    return Column._of(torch.arange(len(array), device="cpu"), Table((), (utf8, offsets - offsets[0])))


def _times(array: Any, pa: Any) -> TypedColumn:
    kind, types = array.type, pa.types
    if types.is_date(kind):
        array, times = array.cast(pa.date32()), Times("date", "D")
    elif types.is_timestamp(kind):
        times = Times("timestamp", kind.unit, kind.tz or "")
    else:
        times = Times("time" if types.is_time(kind) else "duration", kind.unit)
    counts = _filled(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()), pa).long()
    return TypedColumn._from_codes(counts, _gaps(array), times)


def _categories(array: Any, pa: Any) -> TypedColumn:
    """Unlike categories, the values in Arrow's dictionary may repeat or be missing."""
    values = array.dictionary
    if values.null_count or (not isinstance(values.type, pa.BaseExtensionType) and len(values.unique()) < len(values)):
        distinct = values.dictionary_encode()
        indices, values = distinct.indices.take(array.indices), distinct.dictionary
    else:
        indices = array.indices
    labels = from_arrow(values, nullable=True)
    labels = labels if isinstance(labels, Column) else Column._from_flat(values.to_pylist(), (len(values),))
    return TypedColumn._from_codes(_filled(indices, pa).long(), _gaps(indices), Categories(labels, array.type.ordered))


def _unflattened(entry: Any, shape: Shape) -> Any:
    """An entry whose first dim has become `shape`."""
    if isinstance(entry, dict):
        return {key: _unflattened(value, shape) for key, value in entry.items()}
    return move(entry, lambda x: x.reshape(shape + x.shape[1:]), (len(entry),), shape)


def _items(array: Any, size: int, pa: Any) -> Any:
    """The items of lists that all have this size. Those of a missing list are missing."""
    if not array.null_count:
        return array.flatten()
    gaps = _gaps(array).numpy().repeat(size)
    return array.flatten().take(pa.array((~gaps).cumsum() - 1, mask=gaps))


def _extension(array: Any, pa: Any) -> Any:
    """Tensors of one shape, as Arrow and Hugging Face declare them, and pandas' periods. The rest are Python values."""
    kind, rows = array.type, (len(array),)
    if None not in getattr(kind, "shape", [None]):
        values, order = array.storage, getattr(kind, "permutation", None)
        for size in [kind.storage_type.list_size] if pa.types.is_fixed_size_list(values.type) else kind.shape:
            values = _items(values, size, pa)
        entry = _unflattened(from_arrow(values), (*rows, *kind.shape))
        return move(entry, lambda x: x.permute(0, *[dim + 1 for dim in order]), rows, rows) if order else entry
    if kind.extension_name == "pandas.period":
        return TypedColumn._from_codes(_filled(array.storage, pa), _gaps(array), Times("period", kind.freq))
    if kind.extension_name.startswith("pandas."):  # Arrow would give an interval as a dict
        series = array.to_pandas()
        return Column._from_flat(list(series.astype(object).where(series.notna(), None)), rows)
    return Column._from_flat(array.to_pylist(), rows)


def _lists(array: Any, pa: Any) -> Any:
    inner = array.type.value_type
    while pa.types.is_fixed_size_list(inner):
        inner = inner.value_type
    if not _is_numeric(inner, pa.types) or not isinstance(values := from_arrow(array.flatten()), Tensor):
        return Column._from_flat(array.to_pylist(), (len(array),))
    offsets = offsets_of(_filled(array.value_lengths(), pa).long())
    return rows_from_flat(FlatTable(values, offsets), (len(array),), _gaps(array))


def _whole(chunks: Any, pa: Any) -> Any:
    """One array. Offsets and indices get 64 bits, since all chunks together may be too many for fewer."""
    kind = chunks.type
    if chunks.num_chunks == 1:
        return chunks.chunk(0)
    if pa.types.is_string(kind):
        chunks = chunks.cast(pa.large_string())
    elif pa.types.is_list(kind):
        chunks = chunks.cast(pa.large_list(kind.value_type))
    return chunks.combine_chunks()


def _is_numeric(kind: Any, types: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def from_arrow(array: Any, nullable: bool = False) -> Any:
    """An array as an entry, or a struct as a dict of them. docs/datasets.md has the rules in a table.

    Arrow's types do not say whether integers may have gaps. They are a tensor unless they have one or are `nullable`.
    """
    pa = require("pyarrow", "arrow")
    kind, types = array.type, pa.types
    if isinstance(array, pa.ChunkedArray):
        if types.is_dictionary(kind) and array.num_chunks > 1:  # each chunk has categories of its own
            parts = [_categories(chunk, pa) for chunk in array.chunks]
            return parts[0]._join(parts, lambda codes: torch.cat(list(codes)))
        array = _whole(array, pa)
    if isinstance(kind, pa.BaseExtensionType):
        return _extension(array, pa)
    if types.is_dictionary(kind):
        return _categories(array, pa)
    if types.is_run_end_encoded(kind):
        return from_arrow(require("pyarrow.compute", "arrow").run_end_decode(array), nullable)
    if _is_numeric(kind, types):
        return with_gaps(_filled(array, pa), _gaps(array)) if nullable or array.null_count else _filled(array, pa)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return _strings(array.cast(pa.large_string()), pa)
    if types.is_temporal(kind) and not types.is_interval(kind):
        return _times(array, pa)
    if types.is_struct(kind):
        return _fields([field.name for field in kind], array.flatten())
    if types.is_fixed_size_list(kind):
        return _unflattened(from_arrow(_items(array, kind.list_size, pa)), (len(array), kind.list_size))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_list_view(kind) or types.is_large_list_view(kind):
        return _lists(array, pa)
    return Column._from_flat(array.to_pylist(), (len(array),))


def _as_index(entry: Any) -> Any:
    """An index without a name, as a column. It tells which row is which, so arithmetic and `ravel` pass over it."""
    if is_whole_numbers(entry):
        entry = TypedColumn._from_numbers(entry)
    if isinstance(entry, Tensor):
        return Column._from_flat(entry.tolist(), (len(entry),))
    return entry._with(entry._codes, entry._type.but(index=True)) if getattr(entry, "_has_numbers", False) else entry


def kept_ranges(schema: Any) -> dict[str, range]:
    """The pandas indexes of which Arrow keeps only the bounds, unless they have no name and only count the rows."""
    ranges = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            span = range(index["start"], index["stop"], index["step"])
            if index["name"] is not None or (span.step != 1 and len(span) > 1):
                ranges["__index_level_0__" if index["name"] is None else str(index["name"])] = span
    return ranges


def with_range_index(table: Any) -> Any:
    """A table with a column for each of its `kept_ranges`."""
    for name, span in kept_ranges(table.schema).items():
        if name not in table.column_names:
            if len(span) != table.num_rows:
                raise ValueError(
                    f"the index {name!r} is known only as a range, and the table no longer has those rows. "
                    "Make it a column with reset_index() in pandas, or drop it with table.replace_schema_metadata()."
                )
            numbers = require("pyarrow", "arrow").array(np.arange(span.start, span.stop, span.step))
            table = table.add_column(0, name, numbers)
    return table


def from_table(table: Any) -> dict[str, Any]:
    """The columns of a table. If pandas made it, its metadata tells which are nullable, and which are the index."""
    table, by_pandas = with_range_index(table), table.schema.pandas_metadata or {}
    dtypes = {each.get("field_name"): str(each["numpy_type"]) for each in by_pandas.get("columns", ())}
    nullable = [name for name, dtype in dtypes.items() if _NULLABLE.fullmatch(dtype)]
    entries = _fields(table.schema.names, table.columns, nullable)
    return {key: _as_index(e) if by_pandas and UNNAMED_INDEX.fullmatch(key) else e for key, e in entries.items()}


# From a tree to Arrow.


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


def _arrow_array(entry: Any, rows: int, pa: Any) -> Any:
    if isinstance(entry, Node):
        arrays = by_key(entries_of(entry), lambda part: _arrow_array(part, rows, pa))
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


def _rows_of(tree: Node) -> int:
    if not batch_of(tree):
        raise ValueError("a table has rows, and this tree has no batch dim. Give it a batch size, or use tree[None].")
    return batch_of(tree)[0]


def to_arrow(tree: Node) -> Any:
    """`Tree.to_arrow`."""
    pa, rows = require("pyarrow", "arrow"), _rows_of(tree)
    return pa.table(by_key(entries_of(tree), lambda entry: _arrow_array(entry, rows, pa)))


# From pandas to a tree.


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
    index = frame.index
    if index.names == [None] and _counts_rows(index):
        return {}
    levels = [index.get_level_values(i) for i in range(index.nlevels)]
    return {
        f"__index_level_{i}__" if level.name is None else level.name: level.to_series()
        for i, level in enumerate(levels)
        if level.name not in frame.columns or not level.to_series(index).equals(frame[level.name])
    }


def _counts_rows(index: Any) -> bool:
    """A range may start anywhere, as that of one part of a long file does."""
    if isinstance(index, require("pandas", "pandas").RangeIndex):
        return index.step == 1 or len(index) < 2
    return bool(index.dtype == np.int64 and np.array_equal(index, np.arange(len(index))))


def from_frame(frame: Any) -> dict[tuple[str, ...], Any]:
    """The columns of a frame, after the levels of its index."""
    _check_distinct([name for name in frame.index.names if name is not None])
    index = _index_columns(frame)
    columns = [*index.items(), *frame.items()]
    _check_distinct([unravel_key(_key(label)) for label, _ in columns])
    entries = {}
    for label, series in columns:
        try:
            entry = from_series(series)
        except Exception as error:
            blame(error, *_key(label))
            raise
        if label in index and series.name is None:
            entry = _as_index(torch.from_numpy(entry) if isinstance(entry, np.ndarray) else entry)
        entries[_key(label)] = entry
    return entries


# From a tree to pandas.


def _series(entry: Any, rows: int, pa: Any, pandas: Any) -> Any:
    """Children and feature dims keep Arrow's types, so that `freeze` gives them back as they were."""
    if type(entry) is Column and len(entry.shape) == 1 and not entry._table.is_text:
        values = entry._flat()
        if set(map(type, values)) - {type(None)} != {str}:
            series = pandas.Series(np.fromiter(values, object, rows), dtype=object)
            return series if any([value is None for value in values]) else series.infer_objects()
    if is_dense(entry) and entry.ndim == 1:
        return pandas.Series(portable(entry), copy=True)
    array = _arrow_array(entry, rows, pa)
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
    rows = _rows_of(tree)
    columns = by_key(entries_of(flat), lambda entry: _series(entry, rows, pa, pandas))
    frame = pandas.DataFrame(columns, pandas.RangeIndex(rows), copy=False)
    levels = sorted(filter(UNNAMED_INDEX.fullmatch, columns))
    return frame.set_index(levels).rename_axis([None] * len(levels)) if levels else frame
