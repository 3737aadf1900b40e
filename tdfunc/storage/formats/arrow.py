"""Parquet and Arrow files, which are read into memory."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tdfunc._extras import require
from tdfunc.core.join import cat_nodes
from tdfunc.core.node import Node
from tdfunc.core.tables import from_arrow, from_table, kept_ranges, python_values, to_arrow, with_range_index
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import MismatchError, StoreError
from tdfunc.leaves.column import Column, column
from tdfunc.leaves.constant import Constant
from tdfunc.storage.decode import Request
from tdfunc.storage.descriptions import Description, UnsupportedError, build_frozen, converting, to_json, unreadable
from tdfunc.storage.formats.outline import Outliner, as_column, assemble

SUFFIXES = (".parquet", ".pq")
_OUTLINE = b"tdfunc"


def _has_floats(array: Any) -> bool:
    """Whether an array holds Python's floats, alone or in lists."""
    return "double" in str(array.type) and "struct" not in str(array.type)


def _comes_back(leaf: Column) -> bool:
    """Whether Arrow has a type for these values that gives them back as they are."""
    if leaf._table.is_text:
        return True
    values, pa = leaf._flat(), require("pyarrow", "arrow")
    try:
        array = python_values(values, pa)
        back = array.to_pylist() if _has_floats(array) else as_column(from_arrow(array), ())._flat()
        return "struct<>" not in str(array.type) and repr(back) == repr(values)
    except (TypeError, ValueError):
        return False


def _as_table(leaves: Mapping[str, Any], rows: int) -> Node:
    """Parquet has no struct without fields. Of the constants, the plain ones become columns for other readers."""
    data = {key: _as_table(leaf, rows) if isinstance(leaf, dict) else leaf for key, leaf in leaves.items()}
    for key, leaf in list(data.items()):
        if isinstance(leaf, Column) and leaf.categories and type(leaf.categories[0]).__name__ in ("Interval", "Period"):
            # Parquet cannot write these as categories. The outline keeps them.
            data[key] = Column._from_flat(leaf._flat(), tuple(leaf.shape))
        elif isinstance(leaf, Constant):
            is_plain = type(to_json(leaf.data)) not in (list, dict)
            if not is_plain or not _comes_back(Column._from_flat([leaf.data], (1,))):
                del data[key]
        elif isinstance(leaf, Node) and not entries_of(leaf):
            del data[key]
    return build_frozen(data, (rows,), None, None, False)


def write_parquet(tree: Node, draft: str, **options: Any) -> None:
    """Export a tree, with a row for each position of its first batch dim."""
    parquet = require("pyarrow.parquet", "arrow")
    outline, leaves = Outliner(_comes_back, as_paths=False).split(tree)
    table = to_arrow(_as_table(leaves, batch_of(tree)[0]) if batch_of(tree) else tree)
    for field in table.schema:
        if ">[0]" in str(field.type):  # it would be written, and could not be read
            raise TypeError(
                f"at {field.name!r}: Parquet cannot hold a dim of size 0. Exclude it, or use another format."
            )
    parquet.write_table(table.replace_schema_metadata({_OUTLINE: outline}), draft, **options)


@contextlib.contextmanager
def _blaming(path: str, pa: Any) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise unreadable(path, str(error)) from error


def _restore_gaps(entries: dict[str, Any], arrays: Mapping[str, Any], found: Description) -> None:
    """Read the floats that were exported from a column as Python values. In a tensor, `None` would become NaN."""
    for key, outline in found["entries"].items():
        if (array := arrays.get(key)) is None:
            continue
        if outline["kind"] == "tree" and isinstance(entries[key], dict):
            _restore_gaps(entries[key], dict(zip(entries[key], array.flatten(), strict=True)), outline)
        elif outline["kind"] == "column" and _has_floats(array):
            entries[key] = column(array.to_pylist(), (len(array), *outline["shape"][1:]))


def _tree(path: str, table: Any, request: Request) -> Node:
    outline = (table.schema.metadata or {}).get(_OUTLINE)
    rows = table.num_rows if table.num_columns or outline is None else None
    with converting(path):
        entries = from_table(table)
    if outline is not None:
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):  # `assemble` reports a misfit
            arrays = dict(zip(table.column_names, table.columns, strict=True))
            _restore_gaps(entries, arrays, json.loads(outline)["tree"])
    return assemble(path, entries, outline, request.build, rows)


def _counts(array: Any, pa: Any) -> list[np.ndarray]:
    """The integers under all the timestamps in a column, however deep they lie."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_timestamp(array.type):
        return [array.view(pa.int64()).fill_null(0).to_numpy()]
    if not pa.types.is_nested(array.type):
        return []
    parts = array.flatten() if pa.types.is_struct(array.type) else [array.values]
    return [counts for part in parts for counts in _counts(part, pa)]


def _with_exact_int96(micro: Any, nano: Any, pa: Any) -> Any:
    """Spark's and Hive's INT96 times hold nanoseconds over any years, and Arrow must cut the one or wrap the other.

    So a table is read in both units, and each column is taken in microseconds if that loses nothing.
    """
    for i, name in enumerate(micro.column_names):
        if micro.field(i).type == nano.field(i).type:
            continue
        both = zip(_counts(micro[i], pa), _counts(nano[i], pa), strict=True)
        pairs = [(coarse, fine) for coarse, fine in both if not np.array_equal(coarse, fine)]
        if any([(coarse * 1000 != fine).any() for coarse, fine in pairs]):
            if any([(coarse != fine // 1000).any() for coarse, fine in pairs]):
                raise UnsupportedError(f"{name!r} has both nanoseconds and years outside 1678 to 2261")
            micro = micro.set_column(i, nano.field(i), nano[i])
    return micro


def _read_file(path: str, pa: Any, **options: Any) -> Any:
    parquet = require("pyarrow.parquet", "arrow")
    with _blaming(path, pa), converting(path), pa.OSFile(path) as source:
        table = parquet.read_table(source, coerce_int96_timestamp_unit="us", **options)
        if "INT96" in [field.physical_type for field in parquet.ParquetFile(source).schema]:
            return _with_exact_int96(table, parquet.read_table(source, **options), pa)
        return table


def _read_parts(folder: str, pa: Any) -> list[Any]:
    """A table for each file, in its own schema, with the columns that folders such as `year=2026` give."""
    datasets = require("pyarrow.dataset", "arrow")
    with _blaming(folder, pa):
        files = datasets.dataset(_data_files(folder), partitioning="hive", partition_base_dir=folder, format="parquet")
    tables = []
    for fragment in files.get_fragments():
        table = with_range_index(_read_file(fragment.path, pa))
        for name, value in datasets.get_partition_keys(fragment.partition_expression).items():
            if name not in table.column_names:
                cell = pa.scalar(value, files.schema.field(name).type)
                table = table.append_column(name, pa.repeat(cell, table.num_rows))
        tables.append(table)
    return tables


def _data_files(folder: str) -> list[str]:
    """The data files in a folder and below it. Spark and its kin start the names of their others with `_` or `.`."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
        found += [os.path.join(parent, name) for name in names if name[0] not in "._"]
    return sorted(found)


def is_parquet_folder(path: str) -> bool:
    """Whether `path` is a folder of Parquet files, which may lie in folders such as `year=2026`."""
    if not os.path.isdir(path):
        return False
    names = [name for name in os.listdir(path) if name[0] not in "._"]
    if path.lower().endswith(SUFFIXES):
        return bool(names)
    return bool(names) and all(
        name.lower().endswith(SUFFIXES) or ("=" in name and is_parquet_folder(os.path.join(path, name)))
        for name in names
    )


def open_parquet(path: str, request: Request, columns: Sequence[str] | None = None, filters: Any = None) -> Node:
    """The tree in a Parquet file, or in a folder of such files.

    A column that some files lack has gaps there, and one whose types differ gets a type that holds all its values.
    """
    pa, parquet = require("pyarrow", "arrow"), require("pyarrow.parquet", "arrow")

    def tree(table: Any) -> Node:
        table = table if filters is None else table.filter(parquet.filters_to_expression(filters))
        return _tree(path, table if columns is None else table.select(columns), request)

    if not os.path.isdir(path):
        with _blaming(path, pa):
            has_range = bool(kept_ranges(parquet.read_schema(path)))
        if has_range:
            return tree(with_range_index(_read_file(path, pa)))  # a range is known only for all the rows
        return _tree(path, _read_file(path, pa, columns=columns, filters=filters), request)
    tables = _read_parts(path, pa)
    try:
        if any([_OUTLINE in (table.schema.metadata or {}) for table in tables]):
            return cat_nodes([tree(table) for table in tables])
        whole = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowException, MismatchError) as error:
        raise StoreError(
            f"the files in {path} do not fit one table ({error}). Load them one by one, and convert them."
        ) from error
    return tree(whole)


def open_arrow(path: str, request: Request) -> Node:
    """The tree in an Arrow or Feather file, or in a stream such as Hugging Face datasets writes."""
    pa, feather = require("pyarrow", "arrow"), require("pyarrow.feather", "arrow")
    with _blaming(path, pa), pa.memory_map(path) as source:
        is_file = source.read_at(4, 0) in (b"ARRO", b"FEA1")
        table = feather.read_table(source) if is_file else pa.ipc.open_stream(source).read_all()
        table.validate(full=True)
    return _tree(path, table, request)
