"""What the codes of ragged rows refer to: blocks of rows that are alike, or one buffer that is cut at offsets."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import transform_level
from tdfunc.leaves.coded import Table
from tdfunc.leaves.entry import move, take, to_list
from tdfunc.leaves.segments import gather_segments, offsets_of
from tdfunc.typing import Shape

#: A code names a block in the bits above these, and a row of that block in these.
ROW_BITS = 32
_ROW_MASK = (1 << ROW_BITS) - 1
_OFFSETS: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


class Block(NamedTuple):
    """Rows that are alike: a tensor, any other entry, or `None` for absent rows, with leading dims `lead`."""

    entry: Any
    lead: Shape

    def rows(self, codes: Tensor) -> Any:
        """The rows that the low bits of `codes` name, for reading. They may be a view or a copy."""
        rows, shape, n, total = codes & _ROW_MASK, tuple(codes.shape), len(self.lead), math.prod(self.lead)
        flat = to_list(rows.flatten())
        if flat == list(range(total)):
            if shape == self.lead:
                return self.entry
            return move(self.entry, lambda x: x.reshape((*shape, *x.shape[n:])), self.lead, shape)
        step = flat[1] - flat[0] if len(flat) > 1 else 1
        if not flat or step < 1 or flat != list(range(flat[0], flat[-1] + 1, step)):
            return take(self.entry, self.lead, rows)
        cut = slice(flat[0], flat[-1] + 1, step)
        return move(
            self.entry, lambda x: x.reshape((total, *x.shape[n:]))[cut].reshape(shape + x.shape[n:]), self.lead, shape
        )

    def view(self, codes: Tensor) -> Any:
        """The rows that `codes` name, for writing: a view, or else a copy that is marked so that writes raise."""
        if not self.lead and not codes.ndim:
            return self.entry
        if torch.compiler.is_compiling() or transform_level() is not None:
            return self.rows(codes)
        rows = codes.numpy() & _ROW_MASK
        if rows.shape == self.lead and np.array_equal(rows.ravel(), np.arange(rows.size)):
            return self.entry
        position = np.unravel_index(rows, self.lead) if self.lead else ()
        return move(self.entry, functools.partial(_strided, position, rows.shape), self.lead, rows.shape)


def _strided(position: tuple[Any, ...], shape: Shape, x: Tensor) -> Tensor:
    """`x[position]`, where `position` has an array of this shape for each leading dim. It is a view if it can be."""
    if not shape:
        return x[tuple(map(int, position))]
    n = len(position)
    places = sum([at * stride for at, stride in zip(position, x.stride()[:n], strict=True)], np.zeros(shape, np.int64))
    steps = [np.unique(np.diff(places, axis=dim)).tolist() or [0] for dim in range(len(shape))]
    if all([len(found) == 1 and found[0] >= 0 for found in steps]):
        strides = (*[found[0] for found in steps], *x.stride()[n:])
        return x.as_strided(shape + x.shape[n:], strides, x.storage_offset() + int(places.flat[0]))
    copied: Any = x[tuple(map(torch.from_numpy, position))]
    copied.stands_for_a_view = True
    return copied


def shared_dtype(rows: Sequence[Tensor]) -> torch.dtype:
    """The dtype that holds all rows. Empty ones do not count, since `[]` becomes a tensor of floats."""
    return functools.reduce(torch.promote_types, {row.dtype for row in rows if row.numel()} or {rows[0].dtype})


def _offsets(lengths: Shape, device: torch.device) -> Tensor:
    """The same offsets tensor for all leaves with these lengths: torch only combines jagged tensors that share one."""
    key = lengths, device, torch.is_inference_mode_enabled(), transform_level()
    return _OFFSETS.setdefault(key, torch.tensor([0, *lengths], device=device).cumsum(0))


class FlatTable(Table):
    """Rows that differ in the dim `dim` only, as segments of one tensor. Each is a block with no leading dims.

    Row `i` starts at `offsets[i]`. It ends where the next one starts, unless there are `lengths`.
    """

    reads_text = False

    def __init__(self, values: Tensor, offsets: Tensor, dim: int = 0, lengths: Tensor | None = None) -> None:
        super().__init__()
        self.values, self.bounds, self.dim, self.lengths = values, offsets, dim, lengths
        self.fixed = len(offsets) - 1

    @classmethod
    def from_rows(cls, rows: Sequence[Tensor], dim: int = 0) -> "FlatTable":
        """A copy of one or more rows, end to end."""
        lengths = [row.shape[dim] for row in rows]
        filled = [row for row, length in zip(rows, lengths, strict=True) if length] or rows[:1]
        return cls(torch.cat(list(filled), dim), offsets_of(torch.tensor(lengths, device="cpu")), dim)

    def segments(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The starts and lengths of these rows."""
        starts = self.bounds[:-1].index_select(0, ids)
        return starts, self.bounds[1:].index_select(0, ids) - starts if self.lengths is None else self.lengths[ids]

    def _read(self, ids: Sequence[int]) -> list[Any]:
        starts, lengths = self.segments(torch.tensor(ids, dtype=torch.int64, device="cpu"))
        cuts = zip(to_list(starts), to_list(lengths), strict=True)
        return [Block(self.values.narrow(self.dim, *cut), ()) for cut in cuts]

    def take(self, ids: Tensor, copy: bool = False) -> "FlatTable":
        """A table of just these rows, in this order. Unless `copy`, rows that already lie end to end are a view."""
        starts, lengths = self.segments(ids)
        offsets, values = offsets_of(lengths), self.values
        first = int(starts[0]) if len(starts) else 0
        if not torch.equal(starts - first, offsets[:-1]):
            return FlatTable(gather_segments(values, starts, lengths, self.dim), offsets, self.dim)
        if (total := int(offsets[-1])) != values.shape[self.dim] or first:
            values = values.narrow(self.dim, first, total)
        return FlatTable(values.clone() if copy else values, offsets, self.dim)

    def as_jagged(self, rows: int) -> Tensor:
        """The first `rows`, which fill `values`, as one of torch's jagged tensors."""
        lengths = tuple(to_list(self.bounds.diff()[:rows]))
        offsets, longest = _offsets(lengths, self.values.device), max(lengths, default=0)
        return torch.nested.nested_tensor_from_jagged(self.values, offsets, None, self.dim + 1, max_seqlen=longest)

    def is_tight(self) -> bool:
        """Whether the rows fill `values` from end to end."""
        return self.lengths is None and int(self.bounds[0]) == 0 and int(self.bounds[-1]) == self.values.shape[self.dim]

    def row_kind(self) -> tuple[torch.dtype, torch.device, Shape]:
        """What all rows share: their dtype, their device, and their shape with -1 in `dim`."""
        shape = tuple(self.values.shape)
        return self.values.dtype, self.values.device, (*shape[: self.dim], -1, *shape[self.dim + 1 :])
