"""The door: turns what a user gives into entries that fit a node, or raises."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.batch import as_batch, as_device, as_names, lead_shape, longest_batch, rebatch, relabel, relabel_
from tdfunc.core.dims import bind_batch, is_dim, is_dim_tensor
from tdfunc.core.join import stack_nodes
from tdfunc.core.node import N, Node, names_or_none
from tdfunc.core.traverse import walk
from tdfunc.errors import KeyMismatchError, blame, misfit
from tdfunc.keys import Path, as_path, check_depth
from tdfunc.leaves.base import Entry
from tdfunc.leaves.column import Column, as_rows, column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged


class Branch:
    """Entries gathered from several keys for one child, which takes its batch size from the tree `like`."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Path, Any]] = []
        self.like: Node | None = None

    def absorb(self, value: Any) -> None:
        if isinstance(value, Node):
            self.like = value
        elif not isinstance(value, Mapping):
            raise KeyMismatchError("two keys collide here. Rename one of them, or use another separator.")
        self.pairs += [(as_path(key), entry) for key, entry in fields_of(value).items()]


def group(pairs: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """Sort values by the first part of their paths. Branches merge, and a leaf collides with anything."""
    data: dict[str, Any] = {}
    for path, value in pairs:
        head = path[0]
        if len(path) == 1 and head not in data:
            data[head] = value
            continue
        try:
            if not isinstance(data.get(head), Branch):
                branch = Branch()
                if head in data:
                    branch.absorb(data[head])
                data[head] = branch
            if len(path) == 1:
                data[head].absorb(value)
            else:
                data[head].pairs.append((path[1:], value))
        except Exception as error:
            blame(error, head)
            raise
    return data


def is_record(value: Any) -> bool:
    """Whether `value` is a named tuple or an instance of a dataclass."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields")
    return hasattr(type(value), "__dataclass_fields__")


def fields_of(source: Any) -> Mapping[Any, Any]:
    """The entries of a tree, a mapping, a named tuple or a dataclass."""
    if isinstance(source, Node):
        return source._data
    if isinstance(source, (dict, Mapping)):
        return source
    if not is_record(source):
        raise TypeError(f"a tree is made from a mapping, a dataclass or a named tuple, not a {type(source).__name__}.")
    names = source._fields if isinstance(source, tuple) else [field.name for field in dataclasses.fields(source)]  # type: ignore[attr-defined]
    return {name: getattr(source, name) for name in names}


def fill(node: N, source: Mapping[Any, Any], depth: int = 1) -> N:
    """Admit the entries of `source` into `node`, which is new and empty."""
    check_depth(depth)
    data, batch, n, moves = node._data, node._batch, len(node._batch), node._device is not None
    for key, value in source.items():
        if not isinstance(key, str):
            data.clear()
            return fill(node, group([(as_path(key), value) for key, value in source.items()]), depth)
        if type(value) is Tensor and not moves and not value.is_nested and value.shape[:n] == batch:
            data[key] = value
            continue
        try:
            data[key] = admit(node, node._accept(key, value), depth)
        except Exception as error:
            blame(error, key)
            raise
    return node


def _has_dims(batch_size: Iterable[Any]) -> bool:
    for size in batch_size:
        if type(size) is not int and is_dim(size):
            return True
    return False


def construct(node: Node, source: Any, batch_size: Any, names: Any, device: Any) -> None:
    """Set up a new node from a constructor's arguments. A tree as `source` supplies those that are `None`."""
    if isinstance(source, Node) and not source._frozen and (names is not None or device is not None):
        source = source._copy()  # or its children would take the new names and device too
    entries = {} if source is None else fields_of(source)
    node._data, node._batch, node._names, node._device = {}, (), None, as_device(device)
    if isinstance(source, Node):
        batch_size = source._batch if batch_size is None else batch_size
        node._device = source._device if device is None else node._device
    if isinstance(batch_size, str) and batch_size == "auto":
        batch_size = longest_batch(fill(node._plain()._make({}, ()), entries))
    elif isinstance(batch_size, (list, tuple)) and _has_dims(batch_size):
        entries, batch_size = bind_batch(fill(node._plain()._make({}, ()), entries), batch_size)
    node._batch = () if batch_size is None else as_batch(batch_size)
    if names is None and isinstance(source, Node) and source._batch == node._batch:
        names = source._names
    node._names = as_names(names, node._batch)
    fill(node, entries)


def admit(parent: Node, value: Any, depth: int) -> Any:
    """The entry that `value` becomes inside `parent`, which lies `depth` levels down."""
    batch, device = parent._batch, parent._device
    if type(value) is not dict and not isinstance(value, (Tensor, Entry, Branch)):
        value = _convert(parent, value)
    if isinstance(value, Node):
        return _adopt(parent, value, depth)
    if isinstance(value, (dict, Branch)):
        child = parent._plain()._make({}, batch, parent._names, device)
        if isinstance(value, dict):
            return fill(child, value, depth + 1)
        if value.like is not None and value.like._batch[: len(batch)] == batch:
            child._batch, child._names = value.like._batch, value.like._names
        return fill(child, group(value.pairs), depth + 1)
    if isinstance(value, Constant):
        if value._listed:
            return value if (rows := as_rows(value.data, batch)) is None else rows
        return Column._filled(value.data, batch) if value._cell else Constant(value)
    if isinstance(value, Column) and value._wraps:
        value = value._with(value._codes)
    if isinstance(value, Tensor) and value.is_nested and value.layout != torch.jagged:
        value = Ragged._from_rows(value.unbind(), (value.size(0),))
    shape = lead_shape(value)
    if shape is not None and shape[: len(batch)] != batch:
        raise misfit(shape, batch)
    if device is None:
        return value
    return value._map(lambda x: x.to(device)) if isinstance(value, Entry) else value.to(device)


def _adopt(parent: Node, child: Node, depth: int) -> Node:
    """A tree as a child. It stays the same object unless its kind, batch size or device has to change."""
    found = walk(child, branches=True)
    check_depth(depth + max([len(path) + isinstance(entry, Node) for path, entry in found], default=1))
    if child is parent or any(entry is parent for _, entry in found):
        raise ValueError("a tree cannot contain itself. Insert a copy() of it instead.")
    if child._frozen != parent._frozen:
        child = child._recast(parent._plain())
    n, device = len(parent._batch), parent._device
    if child._batch[:n] != parent._batch:
        child = rebatch(child, parent._batch)
    if device is None:
        device = child._device
    elif child._device != device and any(getattr(e, "device", None) not in (None, device) for _, e in found):
        child = child._map(lambda x: x.to(device))
    if device == child._device and (names_or_none(child._names[:n]) if child._names else None) == parent._names:
        return child
    if child._frozen:
        return relabel(child, parent._names, device)
    relabel_(child, parent._names, device)
    return child


def _convert(parent: Node, value: Any) -> Any:
    """A tensor, a dict or an entry for any other Python value."""
    if isinstance(value, (bool, int, float, complex, torch.SymInt, torch.SymFloat)) and not hasattr(value, "name"):
        return torch.tensor(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        return _from_numpy(np.asarray(value), parent)
    if is_record(value):
        fields = dict(fields_of(value))
        rows = any([_may_have_rows(field, parent) for field in fields.values()])
        return fields if rows or (parent._frozen and not parent._batch) else Constant(value)
    if isinstance(value, (list, tuple, range)):
        return _from_list(value, parent)
    return value if is_dim_tensor(value) else Constant(value)


def _may_have_rows(field: Any, parent: Node) -> bool:
    """Tells a record of data, which becomes a child, from one of settings, which stays a constant."""
    if isinstance(field, (list, range)):
        return (len(field),) == parent._batch[:1]
    return isinstance(field, (Tensor, np.ndarray, Entry)) or is_record(field)


def _from_numpy(array: np.ndarray, parent: Node) -> Any:
    if array.dtype.names:
        return {name: array[name].copy() for name in array.dtype.names}
    if array.dtype.kind not in "biufc":
        return column(array) if array.ndim else Constant(array.item())
    # torch has no read-only tensors, negative strides or foreign byte order.
    if not array.flags.writeable or not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _from_list(values: Any, parent: Node) -> Any:
    first, depth = values, 0
    while isinstance(first, (list, tuple, range)) and len(first):
        first, depth = first[0], depth + 1
        check_depth(depth)
    if isinstance(first, (Tensor, np.ndarray, Node)):
        if isinstance(values, tuple):
            raise TypeError("a tuple of tensors is ambiguous. Give them keys in a dict, or join them with torch.stack.")
        loose = parent._plain()._make({}, ())
        trees = [row if isinstance(row, Node) else fill(loose._copy(), {"": row}) for row in values]
        stacked = stack_nodes(trees, lazy=True)
        return stacked if isinstance(values[0], Node) else stacked._data[""]
    if isinstance(first, (numbers.Number, np.bool_, list, tuple, range)) and not hasattr(first, "name"):
        try:
            return torch.tensor(values)
        except (ValueError, TypeError, RuntimeError):  # of unequal lengths, or not all numbers
            pass
    if not isinstance(values, list):
        return Constant(values)
    rows, constant = as_rows(values, parent._batch), Constant(values)
    constant._listed = True
    return constant if rows is None else rows


def require_tree(value: Any, verb: str) -> None:
    """Refuse what is not a tree."""
    if not isinstance(value, Node):
        raise TypeError(f"{verb} takes a tree, not a {type(value).__name__}. Convert it with tdfunc.freeze.")
