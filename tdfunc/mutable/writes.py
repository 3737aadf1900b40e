"""Writes into a tree's tensors. All of a write is checked before any of it is made, so a refusal changes nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tdfunc._torch import same_view, shares_memory, view_base
from tdfunc.core.edit import Edit
from tdfunc.core.index import PlacedIndex, without_repeats
from tdfunc.core.node import Node
from tdfunc.core.rows import Plan, Write, broadcasts
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError, blame
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column, as_column
from tdfunc.leaves.constant import Constant, UnbatchedTensor, same_value
from tdfunc.leaves.entry import Entry
from tdfunc.leaves.plain import is_only_memory, signed
from tdfunc.leaves.ragged import as_ragged, check_lent_rows, check_reaches_source, is_dense, is_jagged, note_replaced
from tdfunc.storage.arrays import as_numpy
from tdfunc.storage.regions import check_current, region_of
from tdfunc.tracing.context import is_recording
from tdfunc.tree.subscripts import Rows
from tdfunc.typing import Index

#: From this many elements on, NumPy repays the cost of the checks.
_MANY = 1 << 14


def _is_view_of_a_leaf(tensor: Tensor) -> bool:
    base = None if torch.compiler.is_compiling() else view_base(tensor)
    return base is not None and base.is_leaf and base.requires_grad


def _check_writable(target: Tensor) -> None:
    """Raise now if torch would refuse to write into `target`, or if the write would be lost or hit other rows."""
    check_current(target)
    check_reaches_source(target)
    if target.requires_grad and torch.is_grad_enabled() and (target.is_leaf or _is_view_of_a_leaf(target)):
        raise RuntimeError("this leaf requires grad, so it cannot be written in place. Use torch.no_grad(), or .data.")
    if torch.compiler.is_compiling() or not isinstance(target, Tensor) or target.layout != torch.strided:
        return
    if 0 in target.stride() and any(n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True)):
        if target.numel():
            raise RuntimeError("this leaf was expanded, so its rows share memory. Call clone() on the tree first.")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("this leaf was made in inference mode, and can be written only there. Clone it first.")


def _memory_of(tensor: Any) -> int:
    """A number that is equal for tensors that share their storage or map one file, or 0 if that cannot be told."""
    if is_recording() or not isinstance(tensor, Tensor):
        return 0
    try:
        return region.place() if (region := region_of(tensor)) else tensor.untyped_storage().data_ptr()
    except RuntimeError:  # wrappers, as under vmap, have no storage
        return 0


def is_seen_outside(leaf: Any) -> bool:
    """Whether `leaf` lies in a file or in shared memory, where others see its values but not the keys of its tree."""
    if not isinstance(leaf, Tensor):
        return bool(getattr(leaf, "_read_only", None))
    if is_lazy(leaf):
        return False
    leaf = leaf.values() if is_jagged(leaf) else leaf
    return bool(region_of(leaf) or (_memory_of(leaf) and leaf.is_cpu and leaf.is_shared()))


def _memories_of(tensors: Iterable[Any]) -> set[int]:
    """The known `_memory_of` each tensor."""
    return {_memory_of(tensor) for tensor in tensors} - {0}


def _may_overlap(tensor: Any, written: set[int]) -> bool:
    """Whether `tensor` may lie in one of the `written` memories. In a trace or under vmap, it always may."""
    return isinstance(tensor, Tensor) and (not (memory := _memory_of(tensor)) or memory in written)


# Writes into rows.


def _is_plain_memory(x: Tensor) -> bool:
    """Whether NumPy may write here behind torch's back: no gradient, tracer, transform or subclass is watching."""
    if not (is_only_memory(x) and x.is_cpu):
        return False
    return not torch.overrides.has_torch_function((x,)) and not torch.jit.is_tracing()


def _copies_whole_rows(target: Tensor, items: tuple[Any, ...], source: Tensor) -> bool:
    if len(items) != 1 or not isinstance(rows := items[0], Tensor) or is_recording():
        return False
    return rows.ndim == 1 and source.numel() >= _MANY and all(map(_is_plain_memory, (target, rows, source)))


def _put(target: Tensor, items: tuple[Any, ...], source: Tensor) -> None:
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
    leaves = [leaf for _, leaf in walk(tree) if is_dense(leaf) and _memory_of(leaf)]
    return not leaves or any(view_base(x) is not None or 0 < x.nbytes < x.untyped_storage().nbytes() for x in leaves)


def _replacement(rows: Rows, write: Write, tree: Node) -> Any:
    """What takes the place of a constant or a jagged tensor, neither of which can be written into."""
    if not isinstance(write.target, Constant):
        _check_writable(write.target)
    elif write.target._moved and _may_be_a_view(tree):
        raise RuntimeError(
            "the new value differs from this constant, and these rows are a view, whose source would keep the old "
            "one. Write through the source, as in td[index] = value, or clone() the view."
        )
    if getattr(write.holder, "_locked", False):
        raise RuntimeError(
            "a constant or a jagged tensor is replaced, not written into, and this tree is locked. Exclude it from the "
            "value, or write into a copy() of the tree and save that."
        )
    return rows.written(write) if rows.items else write.source.clone()


def _coded_source(write: Write) -> Coded:
    """A private copy of the rows that go into a column or into ragged rows."""
    if write.target._read_only:
        raise RuntimeError(f"this leaf is read-only, since {write.target._read_only}. Exclude it from the value.")
    if isinstance(write.target, Column):
        shape = write.lead + write.target.shape[len(write.holder._batch) :]
        source = write.target._fitted(as_column(write.source, shape))
        return source._with(source._codes.expand(shape).clone())

    def copied(x: Tensor) -> Tensor:
        return x.to(write.holder._device or x.device, copy=True)

    return as_ragged(write.source._map(copied) if isinstance(write.source, Entry) else copied(write.source), write.lead)


def _unbatched_source(target: Tensor, source: object) -> Tensor:
    """A private copy of what overwrites a tensor that all rows share."""
    _check_writable(target)
    if not isinstance(source, UnbatchedTensor) or source.data.shape != target.shape:
        raise MismatchError(
            f"this leaf takes an UnbatchedTensor of shape {list(target.shape)}. Or replace it with set."
        )
    return source.data.to(target.device, target.dtype, copy=True)


def write_rows(tree: Node, index: Index, value: object, allocate: bool) -> None:
    """`tree[index] = value`, all or nothing. With `allocate`, keys that the tree lacks are first filled with zeros."""
    rows = Rows(tree, index)
    plan = Plan(tree, rows.lead, value, allocate)
    check_lent_rows(write.target for write in plan.writes)
    written = _memories_of([write.target for write in plan.writes])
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
                    _check_writable(target)
                    ready.append((target, source.to(target.device, target.dtype, copy=_may_overlap(source, written))))
                elif isinstance(target, UnbatchedTensor) and not rows.items:
                    ready.append((target.data, _unbatched_source(target.data, source)))
                elif isinstance(target, Coded):
                    _check_writable(target._codes)
                    ready.append((target, _coded_source(write)))
                elif not (
                    isinstance(source, Constant)
                    and isinstance(target, Constant)
                    and same_value(source.data, target.data)
                ):
                    replacement = _replacement(rows, write, tree)
            except Exception as error:
                blame(error, *write.path)
                raise
            if replacement is not None:
                edit.put(write.path, replacement)
                replaced.append(target)
        items, last_only = without_repeats(rows.items, tree._batch, rows.lead)
        placed = PlacedIndex(items)
        for target, source in ready:
            if isinstance(target, Coded):
                _put(target._codes, placed.on_device_of(target._codes), target._import(last_only(source)))
            else:
                _put(signed(target), placed.on_device_of(target), last_only(signed(source)))
    for target in replaced:
        if is_jagged(target):
            note_replaced(target)


# Arithmetic in place.


class Calls:
    """The calls of one in-place method. All are checked before the first is made."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: list[tuple[Any, list[Any], dict[str, Any]]] = []
        self.by_memory: dict[int, list[int]] = {}
        self.checked_dtypes: list[Any] = []

    def add(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        _check_writable(target)
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        for x in operands:
            if x.shape != target.shape and not broadcasts(tuple(x.shape), tuple(target.shape)):
                raise MismatchError(
                    f"{self.name} cannot fit {list(x.shape)} into {list(target.shape)}. Use its pure form."
                )
        dtypes = [(x.dtype, x.device) for x in (target, *operands)]
        if dtypes not in self.checked_dtypes and not is_recording():
            self.checked_dtypes.append(dtypes)  # run on empty tensors first, to catch dtype errors before writing
            getattr(self._empty_like(target, 1), self.name)(
                *map(self._empty_like, args), **{k: self._empty_like(v) for k, v in kwargs.items()}
            )
        if not self._repeats(target, operands):
            self.calls.append((target, list(args), kwargs))
        return target

    @staticmethod
    def _empty_like(x: Any, least: int = 0) -> Any:
        return (
            torch.ones((0,) * max(least, min(x.ndim, 1)), dtype=x.dtype, device=x.device)
            if isinstance(x, Tensor)
            else x
        )

    def _repeats(self, target: Tensor, operands: Sequence[Tensor]) -> bool:
        """Whether `target` is already among the calls, as a tied weight is. It must be updated once only."""
        memory = _memory_of(target)
        if is_recording():
            return any([x is target or (shares_memory(x, target) and same_view(x, target)) for x, _, _ in self.calls])
        earlier = self.by_memory.setdefault(target.data_ptr() if memory and target.numel() else id(target), [])
        for other, args, kwargs in [self.calls[i] for i in earlier]:
            if same_view(other, target):
                theirs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
                if not all(torch.equal(a, b) for a, b in zip(operands, theirs, strict=True)):
                    raise MismatchError("another key holds this same tensor, and gets another operand. Clone the tree.")
                return True
        earlier.append(len(self.calls))
        return False

    def run(self) -> None:
        written = _memories_of([call[0] for call in self.calls])

        def kept(x: Any, target: Any) -> Any:
            """An operand that an earlier call may overwrite is copied first."""
            return x.clone() if x is not target and _may_overlap(x, written) else x

        calls = [(t, [kept(x, t) for x in args], {k: kept(x, t) for k, x in kw.items()}) for t, args, kw in self.calls]
        for target, args, kwargs in calls:
            getattr(target, self.name)(*args, **kwargs)
