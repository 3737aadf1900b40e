"""What Parquet, HDF5 and npz files cannot say of a tree, kept in their metadata so that an export comes back whole.

An outline is a description with no arrays: the batch sizes, names, classes, constants, and the kind of each leaf.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.node import Node
from tdfunc.core.traverse import entries_of
from tdfunc.errors import StoreError, blame
from tdfunc.leaves.column import Column, TypedColumn, as_type, type_described
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.flat_rows import flat_rows, rows_from_flat
from tdfunc.leaves.ragged import FlatTable, Ragged, is_dense, is_jagged
from tdfunc.storage.arrays import array_of, dtype_name, dtype_named
from tdfunc.storage.descriptions import (
    Build,
    Description,
    build_constant,
    build_node,
    converting,
    describe_constant,
    describe_node,
    from_json,
    repacked,
    to_json,
)
from tdfunc.storage.manifest import VERSION, check_version
from tdfunc.tree.frozen import freeze
from tdfunc.typing import Shape

_MISFITS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError)


class Outliner:
    """Splits a tree into its outline and nested dicts of tensors, columns and ragged rows.

    Args:
        fits: Whether the format holds a column as it is. One that it does not is written as JSON.
        as_paths: Whether keys become parts of a path, in which a slash or a lone dot must be escaped.
    """

    def __init__(self, fits: Callable[[Column], bool], as_paths: bool) -> None:
        self.fits, self.as_paths = fits, as_paths

    def split(self, tree: Node) -> tuple[str, dict[str, Any]]:
        """The outline as ASCII text, and the leaves."""
        found, leaves = self._node(tree)
        return json.dumps({"format": "tdfunc", "version": VERSION, "tree": found}, separators=(",", ":")), leaves

    def _name(self, key: str) -> str:
        if not self.as_paths:
            return key
        if key in ("", ".", "..", "__tdfunc__"):
            return "%" + key
        return re.sub(r"[/\\%\x00\ud800-\udfff]", lambda match: f"%{ord(match[0]):02X}", key)

    def _node(self, node: Node) -> tuple[Description, dict[str, Any]]:
        found, leaves = describe_node(node), {}
        for key, entry in entries_of(node).items():
            try:
                outline, leaves[name := self._name(key)] = self._entry(entry)
            except Exception as error:
                blame(error, key)
                raise
            found["entries"][key] = outline if name == key else outline | {"name": name}
        return found, leaves

    def _entry(self, entry: Any) -> tuple[Description, Any]:
        if isinstance(entry, Node):
            return self._node(entry)
        if isinstance(entry, UnbatchedTensor):
            if not self.as_paths:
                raise TypeError("a table has no place for an UnbatchedTensor. Exclude this key, or use another format.")
            return self._entry(entry.data)[0] | {"kind": "unbatched"}, entry.data
        if isinstance(entry, Constant):
            return describe_constant(entry), entry
        if is_dense(entry):
            return {"kind": "tensor", "dtype": dtype_name(array_of(entry).dtype)}, entry
        found: Description
        if isinstance(entry, TypedColumn):
            _, kind, categories = entry._parts()
            found = {"kind": "typed", "type": kind, "shape": list(entry.shape)}
            if categories is not None:
                found["categories"] = _listed(categories)
            return found, entry
        if not isinstance(entry, Column):
            flat, shape, gaps = flat_rows(entry)
            found = {"kind": "jagged" if is_jagged(entry) else "rows", "dtype": dtype_name(array_of(flat.values).dtype)}
            return found | {"shape": list(shape)}, rows_from_flat(flat, shape, gaps)
        found = {"kind": "column", "shape": list(entry.shape)}
        if self.fits(entry):
            return found, entry
        texts = [json.dumps(to_json(value), separators=(",", ":")) for value in entry._flat()]
        return found | {"encoding": "json"}, Column._from_flat(texts, tuple(entry.shape))


def _listed(categories: Column) -> Description:
    """Categories go into the outline, since Parquet keeps only those that are strings."""
    if isinstance(categories, TypedColumn):
        return {"type": categories._type.described(), "codes": categories._codes.tolist()}
    return {"values": [to_json(value) for value in categories._flat()]}


def _unlisted(found: Description) -> Column:
    if "type" in found:
        return TypedColumn._from_parts(torch.tensor(found["codes"], dtype=torch.int64), found["type"], None)
    return Column._from_flat([from_json(value) for value in found["values"]], (len(found["values"]),))


def as_column(leaf: Any, shape: Shape) -> Column:
    """What a reader made of a column of Python values, as a column again."""
    if isinstance(leaf, Constant):
        return Column._from_flat([leaf.data], ())
    if isinstance(leaf, Ragged):
        return Column._from_flat([row if row is None else row.tolist() for row in leaf._rows()], tuple(leaf.batch_size))
    if isinstance(leaf, Tensor):
        return Column._from_flat(leaf.flatten().tolist(), tuple(leaf.shape))
    if not isinstance(leaf, Column) or leaf.shape[1:] != shape[1:]:
        raise ValueError("a column has another shape")
    return Column._from_flat(leaf._flat(), tuple(leaf.shape)) if isinstance(leaf, TypedColumn) else leaf


def _typed(leaf: Any, found: Description) -> TypedColumn:
    kind = type_described(found["type"], _unlisted(found["categories"]) if "categories" in found else None)
    if isinstance(leaf, Node):
        values, gaps = entries_of(leaf)["values"], entries_of(leaf)["gaps"]
        return TypedColumn._from_codes(values.view(torch.int64) if values.itemsize == 8 else values.long(), gaps, kind)
    if isinstance(leaf, Tensor) and found["type"]["family"] == "integers":
        leaf = TypedColumn._from_numbers(leaf)
    if not isinstance(leaf, TypedColumn) or not leaf._is(type(kind)):  # Parquet gave the values of some categories
        leaf = as_column(leaf, tuple(found["shape"]))
    return as_type(leaf, kind)


def _rows(leaf: Any, found: Description) -> Ragged:
    if not isinstance(leaf, Node):
        return leaf
    values, offsets, shape = entries_of(leaf)["values"], entries_of(leaf)["offsets"], tuple(found["shape"])
    bounds = offsets.shape == (np.prod(shape, dtype=int) + 1,) and offsets[0] == 0 and offsets[-1] == len(values)
    if not bounds or offsets.dtype != torch.int64 or (offsets.diff() < 0).any():
        raise ValueError("the offsets of some ragged rows do not fit their values")
    return rows_from_flat(FlatTable(values, offsets), shape, entries_of(leaf).get("gaps"))


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `portable`, unless another tool has stored values that need the wider dtype."""
    if x.dtype == dtype or x.dtype not in (torch.float32, torch.complex64):
        return x
    return narrow if torch.allclose((narrow := x.to(dtype)).to(x.dtype), x, 0, 0, equal_nan=True) else x


def _leaf(leaf: Any, found: Description) -> Any:
    match found["kind"]:
        case "tensor":
            return _narrowed(leaf, dtype_named(found["dtype"])) if isinstance(leaf, Tensor) else leaf
        case "unbatched":
            return UnbatchedTensor(_narrowed(leaf, dtype_named(found["dtype"])))
        case "typed":
            return _typed(leaf, found)
        case "column":
            column = as_column(leaf, tuple(found["shape"]))
            if "encoding" not in found:
                return column
            return Column._from_flat([from_json(json.loads(text)) for text in column._flat()], tuple(column.shape))
        case "constant":  # in a table it is repeated in each row, where another tool may have changed it
            constant = build_constant(found)
            cells = [] if leaf is None else as_column(leaf, tuple(lead_shape(leaf) or ()))._flat()
            return constant if all([cell == constant.data for cell in cells]) else leaf
    rows = _rows(leaf, found)._map(lambda x: _narrowed(x, dtype_named(found["dtype"])))
    rows._jagged = int(found["kind"] == "jagged")
    return rows._settle(rows._codes) if rows._jagged else rows


def _restored(read: Node | None, found: Description, rows: int | None, build: Build, root: bool) -> Node:
    """Keys that another tool has added or removed, and rows in a table, stay added or removed."""
    entries, data = dict(entries_of(read)) if read is not None else {}, {}
    for key, outline in found["entries"].items():
        entry = entries.pop(outline.get("name", key), None)
        if outline["kind"] == "tree":
            data[key] = _restored(entry, outline, rows, build, False)
        elif entry is not None or outline["kind"] == "constant":
            try:
                data[key] = _leaf(entry, outline)
            except Exception as error:
                blame(error, key)
                raise
    data |= {key: rebuilt(entry, build, False) if isinstance(entry, Node) else entry for key, entry in entries.items()}
    header = found if rows is None else found | {"batch_size": [rows, *found["batch_size"][1:]]}
    return build_node(header, data, build, root)


def rebuilt(tree: Node, build: Build, root: bool = True) -> Node:
    """A tree with the types that `build` chooses."""
    data = {key: rebuilt(e, build, False) if isinstance(e, Node) else e for key, e in entries_of(tree).items()}
    return repacked(build_node(found := describe_node(tree), data, build, root), found)


def assemble(path: str, entries: Mapping[Any, Any], outline: Any, build: Build, rows: int | None = None) -> Node:
    """The tree of the entries that were read from a file. A table tells its `rows`, and an export has an `outline`."""
    with converting(path):
        read = freeze(entries, () if rows is None else (rows,))
    if outline is not None:
        try:
            check_version(found := json.loads(outline), path)
            return repacked(_restored(read, found["tree"], rows, build, True), found["tree"])
        except StoreError:
            raise
        except _MISFITS as error:
            raise StoreError(
                f"{path} has changed since tdfunc exported it, and no longer fits the tree that its metadata describes "
                f"({error}). To read it as any such file, remove the entry that is named tdfunc from its metadata."
            ) from error
    return rebuilt(read, build)
