"""Rows that a trace takes with an integer tensor that has no dims, as in `x[i]` inside a loop.

torch reads such an index as a Python int, and gives a view. A graph must gather a copy instead, so to act as a view,
that copy is kept in step with its source.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdfunc.transforms.jit.graph import Buffer
from tdfunc.transforms.jit.layers import at_level, kind_of
from tdfunc.transforms.value_readers import split_index

aten = torch.ops.aten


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
        if (parts := split_index(x, index)) is None:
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
