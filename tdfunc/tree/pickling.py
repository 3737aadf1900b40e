"""Pickling, which also serves `copy.deepcopy` and `torch.load(weights_only=True)`."""

from typing import Any

import torch
from torch import Tensor

from tdfunc.core.contents import is_plain_tensor
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, pack_node
from tdfunc.core.sequence import SEQUENCE_KINDS, as_sequence, sequence_kind
from tdfunc.core.traverse import replace_leaves, walk
from tdfunc.leaves.column import restore_column
from tdfunc.leaves.constant import Constant, MetaData, UnbatchedTensor
from tdfunc.leaves.entry import kept_for_spawn
from tdfunc.leaves.ragged import restore_ragged
from tdfunc.typing import Names, Shape

_FIELDS = ("_data", "_batch", "_names", "_device")


def _own_copy(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _copies_of_views(node: Node) -> dict[int, Tensor]:
    """Copies, by `id`, of the leaves that divide one buffer among them. pickle would write that buffer once for each.

    Views that overlap are left alone, as are those of a file or of shared memory, which others are meant to see.
    """
    views: dict[int, dict[int, Tensor]] = {}
    for _, leaf in walk(node):
        if is_plain_tensor(leaf) and leaf.is_cpu and not isinstance(leaf, torch.nn.Parameter):
            storage = leaf.untyped_storage()
            if leaf.nbytes < storage.nbytes() and storage.resizable() and not storage.is_shared():
                views.setdefault(storage.data_ptr(), {})[id(leaf)] = leaf
    copies: dict[int, Tensor] = {}
    for group in views.values():
        leaves = list(group.values())
        if len(leaves) > 1 and sum(x.nbytes for x in leaves) <= leaves[0].untyped_storage().nbytes():
            copies |= {key: _own_copy(x) for key, x in group.items()}
    return copies


def reduce_tree(node: Node) -> tuple[Any, ...]:
    """`Tree.__reduce__`. A packed tree is stored as plain leaves, so that its layout is no part of the format."""
    packed = is_packed(node)
    state = {name: value for name, value in vars(node).items() if name not in _FIELDS + node._transient}
    if packed:  # a pickled view would bring its whole buffer along
        node = node._copy()._map(_own_copy)
    elif copies := _copies_of_views(node):
        node = replace_leaves(node, {path: copies.get(id(leaf), leaf) for path, leaf in walk(node)})
    fields = node._data, node._batch, node._names, node._device, packed, state
    if (kind := sequence_kind(node)) is not None:
        return restore_tree, kept_for_spawn((node._plain(), *fields, kind.__name__))
    return restore_tree, kept_for_spawn((type(node), *fields))


def restore_tree(
    cls: Any,
    data: dict[str, Any],
    batch: Shape,
    names: Names | None,
    device: Any,
    packed: bool,
    state: dict[str, Any],
    sequence: str | None = None,
) -> Node:
    """Pickles name this function, so its place and arguments are fixed."""
    if not (isinstance(cls, type) and issubclass(cls, Node)):
        raise TypeError(f"this pickle is damaged: {cls!r} is not a kind of tree.")
    devices = {value.device for value in data.values() if hasattr(value, "device")}
    if device is not None and devices - {device}:  # moved by `map_location`
        device = devices.pop() if len(devices) == 1 else None
    node = cls._make(dict(data), tuple(batch), names, device)
    if sequence is not None:
        node = as_sequence(node, SEQUENCE_KINDS[sequence])
    vars(node).update(state)
    return pack_node(node) if packed else node


torch.serialization.add_safe_globals(
    [restore_tree, restore_column, restore_ragged, Constant, MetaData, UnbatchedTensor]
)
