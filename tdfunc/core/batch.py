"""Batch sizes, dim names and devices: reading them from a user, and changing them on a tree."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc.core.node import N, Node, names_or_none, sequence_kind
from tdfunc.core.packed import Packed
from tdfunc.core.traverse import to_python, walk
from tdfunc.errors import blame, misfit
from tdfunc.leaves.column import as_rows, listed_numbers
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.entry import Entry
from tdfunc.leaves.ragged import is_jagged
from tdfunc.typing import Names, Shape

#: Whether strict export takes the batch size of an input for a constant, even where the dims of its leaves are dynamic.
_EXPORT_FIXES_BATCH_SIZES = torch.__version__ < "2.10"


def as_sizes(sizes: Sequence[Any]) -> Shape:
    """Sizes given as `f(2, 3)` or as `f([2, 3])`."""
    if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)):
        sizes = sizes[0]
    return tuple([size if isinstance(size, (int, torch.SymInt)) else operator.index(size) for size in sizes])  # type: ignore[misc]


def as_batch(batch_size: Any) -> Shape:
    """A batch size given as an int or a sequence of ints."""
    try:
        many = isinstance(batch_size, (list, tuple)) or getattr(batch_size, "ndim", 0) > 0
        batch = as_sizes(list(batch_size) if many else [batch_size])
    except TypeError:
        raise TypeError(f'a batch size is an int, a sequence of ints or "auto", not {batch_size!r}.') from None
    for size in batch:
        if size < 0:
            raise ValueError(f"the batch size {list(batch)} has a negative entry.")
    return batch


def as_names(names: Sequence[str | None] | None, batch: Shape) -> Names | None:
    """Dim names, checked against a batch size."""
    if names is None:
        return None
    given = [name for name in names if name is not None]
    if isinstance(names, str) or len(names) != len(batch) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"the batch size {list(batch)} needs a list with a name or None for each dim, not {names!r}.")
    if len(set(given)) != len(given):
        raise ValueError(f"the dim names {list(names)} are not distinct.")
    return names_or_none(names)


def as_device(device: Any) -> torch.device | None:
    """A device as tensors report it: `"cuda"` gains its index."""
    if device is None:
        return None
    device = torch.device(device)
    return torch.device(device.type) if device.type in ("cpu", "meta") else torch.empty(0, device=device).device


def lead_shape(entry: Any) -> Shape | None:
    """The dims of an entry that may be batch dims, or `None` if it fits any batch size."""
    if isinstance(entry, Entry):
        return entry._lead_shape()
    if not isinstance(getattr(entry, "shape", None), tuple):
        return None
    return tuple(entry.shape[:1] if is_jagged(entry) else entry.shape)


def common_prefix(shapes: Sequence[Shape]) -> Shape:
    """The longest shape that all `shapes` start with."""
    prefix = shapes[0] if shapes else ()
    for shape in shapes:
        while shape[: len(prefix)] != prefix:
            prefix = prefix[:-1]
    return prefix


def leaf_shapes(node: Node) -> list[Shape]:
    """The `lead_shape` of every leaf that has one."""
    shapes = [lead_shape(leaf) for _, leaf in walk(node)]
    return [shape for shape in shapes if shape is not None]


def stated_batch(node: Node) -> Shape:
    """The batch size to tell users, who may compute with it."""
    if _EXPORT_FIXES_BATCH_SIZES and torch.compiler.is_exporting() and (shapes := leaf_shapes(node)):
        return shapes[0][: len(node._batch)]
    return node._batch


def _outside_lists(node: Node) -> list[Any]:
    """The leaves of a node, with each list that is a sequence as one entry."""
    entries = []
    for entry in node._data.values():
        entries += _outside_lists(entry) if isinstance(entry, Node) and sequence_kind(entry) is not list else [entry]
    return entries


def longest_batch(node: Node) -> Shape:
    """The longest batch size that fits the leaves. A list as long as the other leaves counts as one item for each row.

    Without other leaves, lists of one length give the batch size.
    """
    shapes, lengths, sequence_lengths = [], [], []
    for entry in _outside_lists(node):
        if isinstance(entry, Node):
            sequence_lengths.append((len(entry._data),))
        elif isinstance(entry, Constant) and entry._listed:
            lengths.append((len(entry.data),))
        elif (shape := lead_shape(entry)) is not None:
            shapes.append(shape)
    by_rows = common_prefix(shapes or lengths + sequence_lengths)
    if not sequence_lengths or by_rows[:1] in sequence_lengths:
        return by_rows
    return common_prefix(leaf_shapes(node)) or by_rows


def fit_names(names: Names | None, old: Shape, new: Shape) -> Names | None:
    """The names that survive a change of batch size: those of the leading dims that stay."""
    if not names:
        return None
    kept = len(common_prefix([old, new]))
    return names_or_none(names[:kept] + (None,) * (len(new) - kept))


def rows_from_list(values: list[Any], batch: Shape, device: torch.device | None) -> Any:
    """A list as a leaf with one item for each row, or `None` if it is not that long. Numbers with gaps stay numbers."""
    rows = as_rows(values, batch)
    numbers = None if rows is None else listed_numbers(rows)
    return rows if numbers is None else numbers.to(device) if isinstance(numbers, torch.Tensor) else numbers


def rebatch(node: N, batch: Shape) -> N:
    """The same leaves under another batch size. A child keeps its own if that starts with the new one."""
    data = node._data.copy()
    for key, value in data.items():
        try:
            shape = lead_shape(value)
            if isinstance(value, Constant) and value._listed:
                data[key] = value if (rows := rows_from_list(value.data, batch, node._device)) is None else rows
            elif shape is not None and shape[: len(batch)] != batch:
                if not isinstance(value, Node):
                    raise misfit(shape, batch)
                data[key] = _rebatch_child(value, batch)
        except Exception as error:
            blame(error, key)
            raise
    return node._like(data, batch, fit_names(node._names, node._batch, batch))


def auto_sized(node: N, batch_dims: int | None) -> N:
    """Each node with the longest batch size that its own leaves allow."""
    sized = rebatch(
        node, (longest_batch(node) if leaf_shapes(node) else node._batch or longest_batch(node))[:batch_dims]
    )
    for key, value in sized._data.items():
        if isinstance(value, Node) and leaf_shapes(value):
            sized._data[key] = auto_sized(value, batch_dims)
    return sized


def resized_for(kept: N, source: Node) -> N:
    """`kept`, in which each node whose batch size does not lead that of its counterpart in `source` takes that one."""
    if kept._batch[: len(source._batch)] != source._batch:
        kept = rebatch(kept, source._batch)
    for key, child in source._data.items():
        if isinstance(child, Node) and isinstance(kept._data.get(key), Node):
            kept._data[key] = resized_for(kept._data[key], child)
    return kept


def differs_in_batch_size(tree: Node, source: Node) -> bool:
    """Whether two trees, or any two children under the same key, have different batch sizes."""
    children = [(tree._data.get(key), child) for key, child in source._data.items() if isinstance(child, Node)]
    return tree._batch != source._batch or any(
        [isinstance(a, Node) and differs_in_batch_size(a, b) for a, b in children]
    )


def _rebatch_child(child: Node, batch: Shape) -> Any:
    """A list whose tensors do not fit the new batch size becomes a column, if it has an item for each row."""
    try:
        return rebatch(child, batch)
    except RuntimeError:
        rows = as_rows(to_python(child), batch) if sequence_kind(child) is list else None
        if rows is None:
            raise
        return rows


def lead_names(node: Node, names: Names) -> Names | None:
    """The names of `node`, with `names` in place of its leading ones."""
    return as_names(names + (node._names or (None,) * len(node._batch))[len(names) :], node._batch)


def relabel(node: N, names: Names | None, device: torch.device | None) -> N:
    """A copy of the nesting with these leading `names` (`None` keeps them) and this declared device. No leaf moves."""
    packed = type(node._data) is Packed
    entries = node._data.parts if packed else node._data
    data = {key: relabel(v, names, device) if isinstance(v, Node) else v for key, v in entries.items()}
    own = node._names if names is None else lead_names(node, names)
    copy = node._like(Packed(node._data.layout, data, node._batch, own, device) if packed else data, node._batch, own)
    copy._device = device
    return copy


def relabel_(node: Node, names: Names | None, device: torch.device | None) -> None:
    """`relabel` in place, for a mutable node whose children others may hold."""
    node._names, node._device = node._names if names is None else lead_names(node, names), device
    for key, value in node._data.items():
        if isinstance(value, Node):
            if value._frozen:
                node._data[key] = relabel(value, names, device)
            else:
                relabel_(value, names, device)


def surviving_device(device: torch.device | None, data: dict[str, Any]) -> torch.device | None:
    """The declared `device`, if the entries that a user's function made are still on it."""
    if device is not None:
        for value in data.values():
            leaves = value._tensors() if isinstance(value, UnbatchedTensor) else [value]
            if any([getattr(leaf, "device", device) != device for leaf in leaves]):
                return None
    return device
