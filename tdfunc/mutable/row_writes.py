"""Writes into the rows of a tree's leaves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tdfunc._torch import view_base
from tdfunc.core.edit import Edit
from tdfunc.core.index import PlacedIndex, signed, without_repeats
from tdfunc.core.node import Node
from tdfunc.core.rows import Plan, Write
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError, blame
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column, as_column
from tdfunc.leaves.constant import Constant, UnbatchedTensor, same_value
from tdfunc.leaves.entry import Entry
from tdfunc.leaves.ragged import as_ragged, check_lent_rows, is_dense, is_jagged, note_replaced
from tdfunc.mutable.guards import check_writable, may_overlap, memories_of, memory_of
from tdfunc.storage.codec.arrays import as_numpy
from tdfunc.tracing.context import is_recording
from tdfunc.tree.subscripts import RowUpdates
from tdfunc.typing import Index

#: From this many elements on, NumPy repays the cost of the checks.
_MANY = 1 << 14


def _is_plain_memory(x: Tensor) -> bool:
    """Whether NumPy may write here behind torch's back: no gradient, tracer, transform or subclass is watching."""
    if not x.is_cpu or x.requires_grad or x.is_conj() or x.is_neg() or x.is_quantized or not memory_of(x):
        return False
    watched = torch.overrides.has_torch_function((x,)) or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not watched and not torch.jit.is_tracing() and unpack_dual(x).tangent is None


def _copies_whole_rows(target: Tensor, items: tuple[Any, ...], source: Tensor) -> bool:
    if len(items) != 1 or not isinstance(rows := items[0], Tensor) or is_recording():
        return False
    return rows.ndim == 1 and source.numel() >= _MANY and all(map(_is_plain_memory, (target, rows, source)))


def put(target: Tensor, items: tuple[Any, ...], source: Tensor) -> None:
    """`target[items] = source`, where `source` has just the shape, dtype and device of those rows."""
    if _copies_whole_rows(target, items, source):  # NumPy copies a row at a time, and torch an element at a time
        as_numpy(target)[items[0].numpy()] = as_numpy(source)
        torch.autograd.graph.increment_version(target)
    elif items:
        target[items] = source
    else:
        target.copy_(source)


def _may_be_a_view(tree: Node) -> bool:
    """Whether a tree that came out of a batch operation still shares its rows with the source."""
    leaves = [leaf for _, leaf in walk(tree) if is_dense(leaf) and memory_of(leaf)]
    return not leaves or any(view_base(x) is not None or 0 < x.nbytes < x.untyped_storage().nbytes() for x in leaves)


def _replacement(rows: RowUpdates[Any], write: Write, in_view: Callable[[], bool]) -> Any:
    """What takes the place of a constant or a jagged tensor, neither of which can be written into."""
    if not isinstance(write.target, Constant):
        check_writable(write.target)
    elif write.target._moved and in_view():
        raise RuntimeError(
            "the new value differs from this constant, and these rows are a view, whose source would keep the old "
            "one. Write through the source, as in td[index] = value, or clone() the view."
        )
    if getattr(write.holder, "_locked", False):
        raise RuntimeError(
            "a constant or a jagged tensor is replaced, not written into, and this tree is locked. Exclude it from the "
            "value, or write into a copy() of the tree and save that."
        )
    return rows._written(write) if rows._items else write.source.clone()


def _coded_source(write: Write) -> Coded:
    """A private copy of the rows that go into a column or into ragged rows."""
    if write.target._read_only:
        raise RuntimeError(f"this leaf is read-only, since {write.target._read_only}. Exclude it from the value.")
    if isinstance(write.target, Column):
        shape = write.lead + write.target.shape[len(write.holder._batch) :]
        source = as_column(write.source, shape)
        return source._with(source._codes.expand(shape).clone())

    def copied(x: Tensor) -> Tensor:
        return x.to(write.holder._device or x.device, copy=True)

    return as_ragged(write.source._map(copied) if isinstance(write.source, Entry) else copied(write.source), write.lead)


def _unbatched_source(target: Tensor, source: object) -> Tensor:
    """A private copy of what overwrites a tensor that all rows share."""
    check_writable(target)
    if not isinstance(source, UnbatchedTensor) or source.data.shape != target.shape:
        raise MismatchError(
            f"this leaf takes an UnbatchedTensor of shape {list(target.shape)}. Or replace it with set."
        )
    return source.data.to(target.device, target.dtype, copy=True)


def write_rows(tree: Node, index: Index, value: object, allocate: bool) -> None:
    """`tree[index] = value`, all or nothing. With `allocate`, keys that the tree lacks are first filled with zeros."""
    rows = RowUpdates(tree, index)
    plan = Plan(tree, rows._lead, value, allocate)
    check_lent_rows(write.target for write in plan.writes)
    written = memories_of([write.target for write in plan.writes])
    answers: list[bool] = []

    def in_view() -> bool:
        if not answers:
            answers.append(_may_be_a_view(tree))
        return answers[0]

    ready: list[tuple[Any, Any]] = []
    replaced: list[Any] = []
    with Edit(tree, in_place=True) as edit:
        for path, entry in plan.new:
            edit.put(path, entry)
        for write in plan.writes:
            target, source, replacement = write.target, write.source, None
            try:
                if write.holder._frozen:
                    raise write.holder._frozen_error()
                if is_dense(target):
                    check_writable(target)
                    ready.append((target, source.to(target.device, target.dtype, copy=may_overlap(source, written))))
                elif isinstance(target, UnbatchedTensor) and not rows._items:
                    ready.append((target.data, _unbatched_source(target.data, source)))
                elif isinstance(target, Coded):
                    check_writable(target._codes)
                    ready.append((target, _coded_source(write)))
                elif not (
                    isinstance(source, Constant)
                    and isinstance(target, Constant)
                    and same_value(source.data, target.data)
                ):
                    replacement = _replacement(rows, write, in_view)
            except Exception as error:
                blame(error, *write.path)
                raise
            if replacement is not None:
                edit.put(write.path, replacement)
                replaced.append(target)
        items, last_only = without_repeats(rows._items, tree._batch, rows._lead)
        placed = PlacedIndex(items)
        for target, source in ready:
            if isinstance(target, Coded):
                put(target._codes, placed.on_device_of(target._codes), target._import(last_only(source)))
            else:
                put(signed(target), placed.on_device_of(target), last_only(signed(source)))
    for target in replaced:
        if is_jagged(target):
            note_replaced(target)
