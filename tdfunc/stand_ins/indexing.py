"""Stand-ins for reading and writing at positions that are mapped or traced.

torch reads an integer tensor with no dims as a Python int, and gives a view. Where that tensor cannot be read, the
rows must be gathered into a copy, which is then kept in step with its source as a view would be.
"""

import weakref
from collections.abc import Sequence
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc import _torch
from tdfunc.leaves.entry import with_ndim
from tdfunc.tracing.context import current, is_tracing
from tdfunc.tracing.effects import require
from tdfunc.tracing.stand_in_table import Function, stand_in, this_thread, unreadable
from tdfunc.tracing.wrappers import at_level

aten = torch.ops.aten
#: An item for each dim, or for each few that a mask covers. `None` takes a whole dim.
Indices = list[Tensor | None]


def _is_unreadable(item: object) -> bool:
    return isinstance(item, Tensor) and (is_tracing() or _torch.is_vmapped(item))


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _dims_taken(items: Sequence[Any]) -> int:
    """How many dims these items of an index consume."""
    items = [item for item in items if item is not None and item is not Ellipsis and not isinstance(item, bool)]
    return sum([item.ndim if _is_mask(item) else 1 for item in items])


def _split_at_position(x: Tensor, index: Any) -> tuple[Indices, tuple[object, ...]] | None:
    """The first unreadable integer in `index`, as an index of its own; and the rest of `index`."""
    items = index if isinstance(index, tuple) else (index,)
    for at, item in enumerate(items):
        if _is_unreadable(item) and not item.ndim and not _is_mask(item):
            if item.is_floating_point() or item.is_complex():
                raise IndexError(f"an index must be an integer, not of {item.dtype}.")
            after_dots = any(each is Ellipsis for each in items[:at])
            dim = x.ndim - _dims_taken(items[at:]) if after_dots else _dims_taken(items[:at])
            return [*[None] * dim, item.to(torch.int64, copy=True)], items[:at] + items[at + 1 :]
    return None


def _split_at_tensors(x: Tensor, index: Any) -> tuple[Tensor, Indices]:
    """The view of `x` that the numbers and slices in `index` take, and the tensors that index that view."""
    given = index if isinstance(index, tuple) else (index,)
    items = [_as_index_tensor(item) if isinstance(item, (list, tuple, range, np.ndarray)) else item for item in given]
    basic: list[Any] = []
    indices: Indices = []
    for item in items:
        if isinstance(item, bool) or (_is_mask(item) and not item.ndim):
            basic.append(None)
            indices.append(torch.zeros(int(item), dtype=torch.int64))
        elif isinstance(item, Tensor) and item.ndim:
            basic += [slice(None)] * _dims_taken([item])
            indices.append(item)
        else:
            basic.append(item)
            count = x.ndim - _dims_taken(items) if item is Ellipsis else item is None or isinstance(item, slice)
            indices += [None] * count
    return x[tuple(basic)], indices


def _as_index_tensor(item: Any) -> Tensor:
    tensor = torch.as_tensor(item)
    return tensor if tensor.numel() else tensor.long()


def _put(x: Tensor, indices: Indices, value: Tensor) -> None:
    """`index_put_`. vmap's rule lines `value` up rightly only if the indexed dims come first, so they go there."""
    tensors = [item for item in indices if item is not None]
    dims: list[int] = []
    start = 0
    for item in indices:
        count = 1 if item is None else _dims_taken([item])
        dims += [] if item is None else range(start, start + count)
        start += count
    ndim = max([1 if _is_mask(item) else item.ndim for item in tensors])
    whole_ndim = ndim + x.ndim - len(dims)
    while value.ndim > whole_ndim and value.shape[0] == 1:
        value = value[0]
    if dims[-1] - dims[0] + 1 == len(dims) and value.ndim <= whole_ndim:  # or else torch puts them first too
        value = with_ndim(value, whole_ndim, 0).movedim([dims[0] + i for i in range(ndim)], list(range(ndim)))
    aten.index_put_(x.movedim(dims, list(range(len(dims)))) if dims[-1] >= len(dims) else x, tensors, value)


# Copies that act as views. A trace follows those at unmapped positions itself (see `RowViews`).


class _Copy(NamedTuple):
    """`rows` was gathered from `source` at mapped `indices`."""

    rows: weakref.ref[Tensor]
    source: Tensor
    indices: Indices


class _MappedRows:
    """The live copies that were gathered at mapped positions in this thread."""

    def __init__(self) -> None:
        #: Each copy, by its storage.
        self.copies = WeakIdKeyDictionary()
        #: The storages of the copies, as the keys of a dict, by the storage of their source.
        self._taken_from = WeakIdKeyDictionary()

    def add(self, rows: Tensor, source: Tensor, indices: Indices) -> None:
        self.copies[_storage(rows)] = _Copy(weakref.ref(rows), source, indices)
        self._taken_from.setdefault(_storage(source), WeakIdKeyDictionary())[_storage(rows)] = None

    def after_write(self, x: Tensor, but: object = None) -> None:
        """Pass a write into `x` on to its source and to its own copies, `but` the storage that it came from."""
        storage = _storage(x)
        if (copy := self.copies.get(storage)) is not None and _storage(copy.source) is not but:
            if (rows := copy.rows()) is None:
                raise RuntimeError(
                    "under tdfunc.vmap, a write into this view of x[i] cannot reach x, since i is mapped. Assign to "
                    "x[i, ...], or write into a clone()."
                )
            _put(copy.source, copy.indices, rows)
            self.after_write(copy.source, storage)
        for other in list(self._taken_from.get(storage, ())):
            if other is not but and (rows := (copy := self.copies[other]).rows()) is not None:
                rows.copy_(aten.index(copy.source, copy.indices))
                self.after_write(rows, storage)


def _storage(x: Tensor) -> object:
    plain = at_level(x, 0)
    return plain.untyped_storage() if plain.layout == torch.strided else plain


def _mapped_rows() -> Any:
    return this_thread.notes.get("mapped rows")


def _gather(x: Tensor, indices: list[Any]) -> Tensor:
    """`x[indices]`, acting as a view."""
    if current.tracer is not None and not _torch.is_vmapped(indices[-1]):
        return current.tracer.row_views.gather(x, indices)
    if _mapped_rows() is None:
        this_thread.notes["mapped rows"] = _MappedRows()
    _mapped_rows().add(rows := aten.index(x, indices), x, indices)
    return rows


@stand_in(Tensor.__getitem__, when=unreadable)
def _get_item(original: Function, x: Tensor, index: Any) -> Tensor:
    while (parts := _split_at_position(x, index)) is not None:
        x, index = _gather(x, parts[0]), parts[1]
        if not index:
            return x
    part = original(x, index)
    if _mapped_rows() is not None and _storage(part) is _storage(x) and _storage(x) in _mapped_rows().copies:
        weakref.finalize(part, id, x)  # keeps `x` alive for as long as a write into `part` may need it
    return part


@stand_in(Tensor.select, torch.select, when=unreadable)
def _select(original: Function, /, input: Tensor, dim: int, index: Any) -> Tensor:
    if not _is_unreadable(index) or index.ndim or _is_mask(index):
        return original(input, dim, index)
    input.size(dim)  # raises if there is no such dim
    return _get_item(Tensor.__getitem__, input, (*[slice(None)] * (dim % input.ndim), index))


@stand_in(Tensor.narrow, torch.narrow, when=unreadable)
def _narrow(original: Function, /, input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    if not isinstance(start, Tensor):
        return original(input, dim, start, length)
    if start.ndim or start.is_floating_point() or start.is_complex() or start.dtype == torch.bool:
        raise RuntimeError(f"narrow's start is an integer with no dims, not {start.dtype}{list(start.shape)}.")
    if not _is_unreadable(start):  # vmap has no rule for a start that is a tensor
        return original(input, dim, int(start), length)
    original(input, dim, 0, length)  # checks the other arguments
    size, start = input.size(dim), start.long()
    start = torch.where(start < 0, start + size, start)
    message = f"narrow's start leaves no room for {length} of the {size} items in dim {dim}."
    require((start >= 0) & (start <= size - length), IndexError, message)
    return _gather(input, [*[None] * (dim % input.ndim), start + torch.arange(length, device=start.device)])


@stand_in(Tensor.__setitem__, when=unreadable)
def _set_item(original: Function, x: Tensor, index: Any, value: Any) -> None:
    items = index if isinstance(index, tuple) else (index,)
    covers = _is_mask(index) and _is_unreadable(index) and index.shape == x.shape[: index.ndim]
    if (parts := _split_at_position(x, index)) is not None:
        rows = aten.index(x, parts[0])
        _set_item(original, rows, parts[1], value)
        _put(x, parts[0], rows)
    elif covers and index.device == x.device and isinstance(value, (int, float, complex)):
        x.masked_fill_(with_ndim(index.bool(), x.ndim), value)
    elif covers and index.device == x.device and isinstance(value, Tensor) and not value.ndim:
        x.copy_(torch.where(with_ndim(index.bool(), x.ndim), value.to(x.dtype), x))
    elif isinstance(index, tuple) and _torch.is_vmapped(x) and any(map(_has_dims, items)):
        _put(*_split_at_tensors(x, index), value if isinstance(value, Tensor) else x.new_tensor(value))
    else:
        original(x, index, value)


def _has_dims(item: object) -> bool:
    return isinstance(item, (list, tuple, range)) or (isinstance(item, (Tensor, np.ndarray)) and item.ndim > 0)


_OPERATORS = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()
_WRITERS = {
    *[getattr(Tensor, f"__{name}__") for name in _OPERATORS],
    *[getattr(owner, name) for owner in (Tensor, torch) for name in dir(owner) if name[-1] == "_" and name[0] != "_"],
}


@stand_in(*_WRITERS, when=lambda: unreadable() and _mapped_rows() is not None)
def _write(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    writes_before = _writes_into(args[0]) if args else 0
    result = original(*args, **kwargs)
    if args and (writes_before is None or _writes_into(args[0]) != writes_before):  # `requires_grad_` writes nothing
        _mapped_rows().after_write(args[0])
    return result


@stand_in(
    *[fn for fn in vars(functional).values() if isfunction(fn) and "inplace" in fn.__code__.co_varnames],
    when=lambda: unreadable() and _mapped_rows() is not None,
)
def _maybe_write(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _write(original, *args, **kwargs) if kwargs.get("inplace") else original(*args, **kwargs)


def _writes_into(x: Tensor) -> int | None:
    plain = at_level(x, 0)
    return None if plain.is_inference() else _torch.version_of(plain)
