"""Parquet and Arrow files, which are read into memory."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tdfunc._extras import require
from tdfunc.core.foreign.from_arrow import from_arrow
from tdfunc.core.foreign.to_arrow import python_values, to_arrow
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import StoreError
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.flat_rows import is_text
from tdfunc.storage.codec.checks import damaged
from tdfunc.storage.codec.descriptions import build_frozen, to_json
from tdfunc.storage.formats.outline import Outliner, as_column, assemble
from tdfunc.storage.formats.request import Request

_OUTLINE = b"tdfunc"


def _comes_back(column: Column) -> bool:
    """Whether Arrow has a type for these values that gives them back as they are."""
    if is_text(column):
        return True
    values, pa = column._flat(), require("pyarrow", "arrow")
    try:
        array = python_values(values, pa)
        return "struct<>" not in str(array.type) and repr(as_column(from_arrow(array), ())._flat()) == repr(values)
    except (TypeError, ValueError):
        return False


def _as_table(leaves: Mapping[str, Any], rows: int) -> Node:
    """Parquet has no struct without fields. Of the constants, the plain ones become columns for other readers."""
    data = {key: _as_table(leaf, rows) if isinstance(leaf, dict) else leaf for key, leaf in leaves.items()}
    for key, leaf in list(data.items()):
        if isinstance(leaf, Constant):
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
    except pa.ArrowNotImplementedError as error:
        raise StoreError(f"{path} cannot be read: {error}") from error
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise damaged(path, str(error)) from error


def _tree(path: str, table: Any, request: Request) -> Node:
    """An index that pandas wrote is a key if it has a name. Of one that counts evenly, it writes only the bounds."""
    outline = (table.schema.metadata or {}).get(_OUTLINE)
    rows = table.num_rows if table.num_columns or outline is None else None
    unnamed = [name for name in table.column_names if name.startswith("__index_level_") and outline is None]
    entries = from_arrow(table.drop_columns(unnamed))
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] is not None:
            if len(numbers := np.arange(index["start"], index["stop"], index["step"])) == rows:
                entries = {str(index["name"]): numbers, **entries}
    return assemble(path, entries, outline, request.build, rows)


def open_parquet(path: str, request: Request, **options: Any) -> Node:
    """The tree in a Parquet file, or in a folder of such files."""
    pa, parquet = require("pyarrow", "arrow"), require("pyarrow.parquet", "arrow")
    with _blaming(path, pa), contextlib.nullcontext(path) if os.path.isdir(path) else pa.OSFile(path) as source:
        table = parquet.read_table(source, **options)
    return _tree(path, table, request)


def open_arrow(path: str, request: Request) -> Node:
    """The tree in an Arrow file, or in a stream such as Hugging Face datasets writes."""
    pa = require("pyarrow", "arrow")
    with _blaming(path, pa), pa.memory_map(path) as source:
        opener = pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        table = opener(source).read_all()
        table.validate(full=True)
    return _tree(path, table, request)
