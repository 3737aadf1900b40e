"""Indexing with an integer tensor that has no dims, as in `x[i]` inside a loop.

torch reads such an index as a Python int, and gives a view. A graph must gather a copy instead, so to act as a view,
that copy is kept in step with its source.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.transforms.jit.graph import Buffer
from tdfunc.transforms.jit.layers import at_level, kind_of

aten = torch.ops.aten


def _is_position(item: object) -> bool:
    return isinstance(item, Tensor) and not item.ndim and item.dtype not in (torch.bool, torch.uint8)


def _dims_taken(items: Sequence[object]) -> int:
    """How many dims these items of an index consume."""
    items = [item for item in items if item is not None and item is not Ellipsis and not isinstance(item, bool)]
    return sum([item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items])


def _split_index(x: Tensor, index: object) -> tuple[list[Tensor | None], tuple[object, ...]] | None:
    """The first such tensor in `index`, as an index of its own for `aten.index`; and the rest of `index`."""
    items = index if isinstance(index, tuple) else (index,)
    at = next((i for i, item in enumerate(items) if _is_position(item)), None)
    if at is None:
        return None
    after_dots = any(item is Ellipsis for item in items[:at])
    dim = x.ndim - _dims_taken(items[at:]) if after_dots else _dims_taken(items[:at])
    return [*[None] * dim, items[at].to(torch.int64, copy=True)], items[:at] + items[at + 1 :]


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`."""
    if (parts := _split_index(x, index)) is None:
        x[index] = value
        return
    rows = aten.index(x, parts[0])
    set_item(rows, parts[1], value)
    aten.index_put_(x, parts[0], rows)


@dataclasses.dataclass
class _Copy:
    """`rows` is `source[index]`, for as long as their storages hold these two buffers."""

    source: Tensor
    index: list[Tensor | None]
    rows: Tensor
    buffers: tuple[Buffer | None, Buffer | None] = (None, None)


class RowViews:
    """The copies that stand for views in one trace. `buffer_of` tells what a plain tensor's storage holds."""

    def __init__(self, buffer_of: Callable[[Tensor], Buffer | None]) -> None:
        self._buffer_of = buffer_of
        #: By the id of the copy's storage, which the copy keeps alive.
        self._copies: dict[int, _Copy] = {}

    def _buffers(self, copy: _Copy) -> tuple[Buffer | None, Buffer | None]:
        return self._buffer_of(at_level(copy.source, 0)), self._buffer_of(at_level(copy.rows, 0))

    def _find(self, x: Tensor) -> _Copy | None:
        plain = at_level(x, 0)
        return self._copies.get(id(plain.untyped_storage())) if self._copies and plain.layout == torch.strided else None

    def get_item(self, x: Tensor, index: Any) -> Tensor:
        """`x[index]`."""
        if (parts := _split_index(x, index)) is None:
            return x[index]
        copy = _Copy(x, parts[0], aten.index(x, parts[0]))
        if not any(kind_of(position).mapped for position in parts[0] if position is not None):  # vmap gives a copy too
            copy.buffers = self._buffers(copy)
            self._copies[id(at_level(copy.rows, 0).untyped_storage())] = copy
        return self.get_item(copy.rows, parts[1]) if parts[1] else copy.rows

    def refresh(self, x: Tensor) -> None:
        """Before `x` is read: if it lies in a copy whose source has been written into, gather that again."""
        if (copy := self._find(x)) is not None:
            self.refresh(copy.source)
            if self._buffers(copy)[0] is not copy.buffers[0]:
                copy.rows.copy_(aten.index(copy.source, copy.index))
                copy.buffers = self._buffers(copy)

    def write_back(self, x: Tensor) -> None:
        """After `x` was given to a function: if that wrote into a copy, write into its source too."""
        if (copy := self._find(x)) is not None and self._buffers(copy)[1] is not copy.buffers[1]:
            aten.index_put_(copy.source, copy.index, copy.rows)
            copy.buffers = self._buffers(copy)
            self.write_back(copy.source)
