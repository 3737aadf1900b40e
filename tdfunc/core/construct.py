"""Checking input: turns what a user gives into entries that fit a node, or raises."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.batch import (
    as_batch,
    as_device,
    as_names,
    lead_shape,
    longest_batch,
    rebatch,
    relabel,
    relabel_,
    rows_from_list,
)
from tdfunc.core.contents import data_in, fields_of, hides_tensors, holds_tensors, is_record
from tdfunc.core.crossing import crossed
from tdfunc.core.foreign import is_foreign, read_foreign
from tdfunc.core.index import bind_batch, is_dim, is_dim_tensor
from tdfunc.core.join import stack_nodes
from tdfunc.core.node import N, Node, as_sequence, by_position, names_or_none, sequence_kind
from tdfunc.core.numbers import from_numbers, mixes_numbers_and_tensors, starts_with
from tdfunc.core.traverse import tensors_in, walk
from tdfunc.errors import KeyMismatchError, MismatchError, blame, misfit
from tdfunc.keys import Path, as_path, check_depth
from tdfunc.leaves.column import Column, column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry
from tdfunc.leaves.ragged import Ragged

# Nesting values that come with whole paths as their keys, as in `{("obs", "pixels"): x}`.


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


def group(pairs: Iterable[tuple[Path, Any]], holder: Node) -> dict[str, Any]:
    """Sort values for `holder` by the first part of their paths. Branches merge, and a leaf collides with anything."""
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
                    branch.absorb(crossed(data[head], holder))
                data[head] = branch
            if len(path) == 1:
                data[head].absorb(crossed(value, holder))
            else:
                data[head].pairs.append((path[1:], value))
        except Exception as error:
            blame(error, head)
            raise
    return data


# Keeping the batch size when the `DataLoader` of an older torch pins a tree. torch 2.9 and 2.10 ask whether a batch is
# a mapping before they look for a `pin_memory` method. They then call the class with a dict of pinned values and
# nothing else, so the constructor has to find the original tree itself.

#: 2.13 is the oldest version that is known not to. Where torch does not, the check finds nothing.
PINS_TREES_AS_MAPPINGS = torch.__version__ < "2.13"


def rebuild_if_pinning(node: Node, pinned: Mapping[str, Any]) -> bool:
    """If torch's `pin_memory` is constructing `node`, set it up like the tree that is being pinned, and say so."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tdfunc."):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "torch.utils.data._utils.pin_memory":
        return False
    original = frame.f_locals.get("data")
    if not isinstance(original, Node):
        return False
    node._data = {key: _pinned_entry(entry, pinned[key]) for key, entry in original._data.items()}
    node._batch, node._names, node._device = original._batch, original._names, original._device
    return True


def _pinned_entry(entry: Any, pinned: Any) -> Any:
    """What torch pinned, unless that is the plain value of a constant or a sequence, or a leaf that it passed over."""
    if not isinstance(entry, Entry) or (isinstance(entry, Node) and type(pinned) is type(entry)):
        return pinned
    return entry._map(lambda x: x.pin_memory())


# From a user's values to entries.


def fill(node: N, source: Mapping[Any, Any], depth: int = 1) -> N:
    """Admit the entries of `source` into `node`, which is new and empty."""
    check_depth(depth)
    data, batch, n, moves = node._data, node._batch, len(node._batch), node._device is not None
    for key, value in source.items():
        if not isinstance(key, str):
            data.clear()
            return fill(node, group([(as_path(key), value) for key, value in source.items()], node), depth)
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
    if PINS_TREES_AS_MAPPINGS and batch_size is None and type(source) is dict and not torch.compiler.is_compiling():
        if rebuild_if_pinning(node, source):
            return
    if type(source) is not dict and not isinstance(source, Node) and is_foreign(source):
        source = _from_foreign(source, node._plain())
    source = crossed(source, node)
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
        if isinstance(value, (list, tuple, range)) or is_record(value):
            return _admit_container(parent, value, depth)
        value = _convert(parent, value)
    if isinstance(value, Node):
        return _adopt(parent, value, depth)
    if isinstance(value, (dict, Branch)):
        child = parent._plain()._make({}, batch, parent._names, device)
        if isinstance(value, dict):
            return fill(child, value, depth + 1)
        if value.like is not None and value.like._batch[: len(batch)] == batch:
            child._batch, child._names = value.like._batch, value.like._names
        return fill(child, group(value.pairs, child), depth + 1)
    if isinstance(value, Constant):
        if value._listed:
            return value if (rows := rows_from_list(value.data, batch, device)) is None else rows
        return Column._filled(value.data, batch) if value._cell else value._fresh()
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
    child = crossed(child, parent)
    n, device = len(parent._batch), parent._device
    if child._batch[:n] != parent._batch:
        child = rebatch(child, parent._batch)
    if device is None:
        device = child._device
    elif child._device != device and any([x.device != device for x in tensors_in(child)]):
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
    if is_foreign(value):
        return _from_foreign(value, parent._plain())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        return _from_numpy(np.asarray(value), parent)
    return value if is_dim_tensor(value) else _constant(value)


def _from_foreign(value: Any, plain: type[Node]) -> Any:
    """A table of pandas, Arrow or h5py as a tree, or one of their columns as a leaf."""
    found, batch = read_foreign(value)
    if isinstance(found, dict):
        return fill(plain._make({}, batch), found)
    return admit(plain._make({}, ()), found, 0)


def as_constant(value: object) -> Constant:
    """A value that a user did not wrap in `NonTensorData`, as a constant. One that holds tensors is refused."""
    if hides_tensors(value):
        remedy = "Take nn.parameters(module)" if isinstance(value, torch.nn.Module) else "Put them in dicts or tuples"
        raise TypeError(
            f"this {type(value).__name__} holds tensors, which a tree cannot reach, so indexing, to() and gradients "
            f"would pass over them. {remedy}, or wrap it in tdfunc.NonTensorData to say that a constant is meant."
        )
    return Constant(value)


def _constant(value: object) -> Constant:
    constant = as_constant(value)
    constant._listed = isinstance(value, list)
    return constant


def _from_numpy(array: np.ndarray, parent: Node) -> Any:
    if array.dtype.names:
        return {name: array[name].copy() for name in array.dtype.names}
    if array.dtype.kind not in "biufc":
        return column(array) if array.ndim else Constant(column(array).tolist())
    # torch has no read-only tensors, negative strides or foreign byte order.
    if not array.flags.writeable or not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def admit_sequence(parent: Node, items: tuple[Any, ...] | list[Any], depth: int) -> Node:
    """A tuple or a list as a child of `parent` that keeps its items apart."""
    child = parent._plain()._make({}, parent._batch, parent._names, parent._device)
    if parent._batch:  # a number has no rows
        entries = by_position([Constant(item) if isinstance(item, (int, float, complex)) else item for item in items])
    else:
        entries = by_position(items)
    return as_sequence(fill(child, entries, depth + 1), tuple if isinstance(items, tuple) else list)


def _admit_container(parent: Node, value: Any, depth: int) -> Any:
    """The entry for a list, a tuple, a range or a record. docs/trees.md has the rules in a table."""
    if is_record(value):
        return _admit_record(parent, value, depth)
    data = data_in(value)
    if data and isinstance(value, tuple):
        if starts_with(value, (Tensor, np.ndarray, Node)):
            return admit_sequence(parent, value, depth)
        return _as_child(value, lambda: admit_sequence(parent, value, depth))
    if data and starts_with(value, (Tensor, np.ndarray, Node)) and not mixes_numbers_and_tensors(value):
        return _rows_or_sequence(parent, value, depth)
    if (tensor := from_numbers(value, data=data)) is not None:
        return admit(parent, tensor, depth)
    rows = rows_from_list(value, parent._batch, parent._device) if isinstance(value, list) else None
    if rows is not None:
        if data and all([(lead_shape(x) or ())[: len(parent._batch)] == parent._batch for x in data]):
            raise TypeError(
                f"this list is as long as the batch, and its tensors fit the batch size {list(parent._batch)} too, so "
                "it could be rows or a sequence. Give a tuple for a sequence of children, or tdfunc.column(...) for "
                "one item in each row."
            )
        return rows
    return _as_child(value, lambda: admit_sequence(parent, value, depth)) if data else _constant(value)


def _rows_or_sequence(parent: Node, values: list[Any], depth: int) -> Any:
    """A list of tensors or of trees is stacked. Where it cannot be, or does not fit the batch, it is a sequence."""
    loose, trees = parent._plain()._make({}, ()), [isinstance(row, Node) for row in values]
    if any(trees) and not all(trees):
        return admit_sequence(parent, values, depth)
    rows = values if trees[0] else [fill(loose._copy(), {"": row}, depth + 1) for row in values]
    if not trees[0] and any([sequence_kind(row._data[""]) is not None for row in rows]):
        return admit_sequence(parent, values, depth)
    try:
        stacked = stack_nodes(rows, lazy=True)
        return admit(parent, stacked if trees[0] else stacked._data[""], depth)
    except (RuntimeError, TypeError) as error:
        try:
            return admit_sequence(parent, values, depth)
        except RuntimeError:
            raise error from None


def _as_child(value: Any, make_child: Callable[[], Node]) -> Any:
    """A container of tensors as a child. If it cannot be one, the error says how to keep it as a constant."""
    try:
        return make_child()
    except (RuntimeError, KeyError) as error:
        if "NonTensorData" in str(error):  # a container inside this one has said so
            raise
        raise MismatchError(
            f"this {type(value).__name__} holds tensors, but cannot be a child: {error} To keep it as a constant, "
            "which indexing, to() and gradients pass over, wrap it in tdfunc.NonTensorData."
        ) from None


def _admit_record(parent: Node, record: Any, depth: int) -> Any:
    """A record of data becomes a child, while one of settings stays a constant."""
    fields = dict(fields_of(record))
    if (parent._frozen and not parent._batch) or any([_may_have_rows(field, parent) for field in fields.values()]):
        return admit(parent, fields, depth)
    if holds_tensors(fields):
        return _as_child(record, lambda: admit(parent, fields, depth))
    return _constant(record)


def _may_have_rows(field: Any, parent: Node) -> bool:
    if isinstance(field, (list, range)):
        return (len(field),) == parent._batch[:1]
    return isinstance(field, (Tensor, np.ndarray, Entry)) or is_record(field)


def as_entries(value: object) -> Any:
    """`value` with its records, structured arrays and tuples turned into dicts, at any depth."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: as_entries(value[name].copy()) for name in value.dtype.names}
    if isinstance(value, tuple) and not is_record(value):
        value = by_position(value)
    if not isinstance(value, Node) and (isinstance(value, Mapping) or is_record(value)):
        return {key: as_entries(part) for key, part in fields_of(value).items()}
    return value


def require_tree(value: Any, verb: str) -> None:
    """Refuse what is not a tree."""
    if not isinstance(value, Node):
        raise TypeError(f"{verb} takes a tree, not a {type(value).__name__}. Convert it with tdfunc.freeze.")
