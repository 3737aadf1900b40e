"""Ragged rows: leaves whose rows differ in shape, or are absent, and torch's jagged tensors.

Their codes refer to blocks of rows that are alike, or to one buffer that is cut at offsets.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tdfunc._torch import is_vmapped, shares_memory, transform_level, view_base
from tdfunc.errors import MismatchError
from tdfunc.leaves.coded import Coded, Table, gather_segments, offsets_of
from tdfunc.leaves.column import to_nested_lists
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, LeafFn, Viewing, kept_for_spawn, move, take, to_list
from tdfunc.leaves.plain import is_untracked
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


#: The values, offsets and dim of a `FlatTable`.
Flat: TypeAlias = tuple[Tensor, Tensor, int]


def _one_row_each(shape: Shape) -> Tensor:
    """Codes that name the blocks in turn."""
    return torch.arange(0, math.prod(shape) << ROW_BITS, 1 << ROW_BITS, device="cpu").reshape(shape)


class Ragged(Coded):
    """Rows that differ in shape, as `tdfunc.ragged` and `tdfunc.lazy_stack` make them.

    >>> rows = tdfunc.ragged([[1, 2, 3], [4]])
    >>> rows, rows[1], rows.lengths()
    (Ragged([2, *]), tensor([4]), tensor([3, 1]))

    It follows every batch operation of its tree, and indexing down to one row gives that row's tensor.
    """

    _shift = ROW_BITS
    #: The stacked trees had this many batch dims. A result with no more, all from one block, is dense again.
    _inner = 0
    #: If not 0, a result with one batch dim is a jagged tensor, which is ragged in this dim.
    _jagged = 0
    #: A jagged row of length 0, which tells the other dims when no row is left.
    _blank: Tensor | None = None
    #: Whether the codes were made to name each row of a `FlatTable` in turn. Only a write can change them.
    _in_order = False
    #: The jagged tensor for which this leaf stands during one batch operation.
    _origin: Tensor | None = None

    @classmethod
    def _from_blocks(cls, blocks: Sequence[Block], codes: Tensor, inner: int = 0, jagged: int = 0) -> Self:
        leaf = cls._of(codes, Table(blocks))
        leaf._inner, leaf._jagged = inner, jagged
        return leaf

    @classmethod
    def _from_rows(cls, rows: Sequence[Any], shape: Shape) -> Self:
        """One tensor, other entry or `None` for each position of `shape`."""
        return cls._from_blocks([Block(row, ()) for row in rows], _one_row_each(shape))

    @classmethod
    def _from_flat(cls, table: FlatTable, shape: Shape) -> Self:
        """The rows of `table`, one for each position of `shape`."""
        leaf = cls._of(_one_row_each(shape), table)
        leaf._in_order = table.lengths is None
        return leaf

    def _with(self, codes: Tensor, table: Table | None = None) -> Self:
        leaf = super()._with(codes, table)
        leaf._inner, leaf._jagged, leaf._blank = self._inner, self._jagged, self._blank
        return leaf

    def _settle(self, codes: Tensor, copied: bool = False) -> Any:
        """An operation that copied the codes copies the rows too, as it does the tensors beside them."""
        leaf = self._with(codes)
        if is_vmapped(codes):
            return leaf
        copied = copied or not (is_vmapped(self._codes) or shares_memory(codes, self._codes))
        if codes.ndim == 1 and self._jagged:
            out = leaf._as_jagged()
            out.stands_for_a_view = not copied
            return out
        if copied:
            leaf = leaf._map(torch.clone) if (flat := leaf._end_to_end(copy=True)) is None else leaf._holding(flat)
            codes = leaf._codes
        if codes.ndim <= self._inner:
            ids = to_list((codes >> ROW_BITS).unique()) if codes.ndim else [int(codes) >> ROW_BITS]
            if len(ids) == 1:
                block = leaf._table.get(ids)[0]
                return block.rows(codes) if copied else watched_view(block, leaf, self._origin)
            leaf._inner = codes.ndim - 1
        return leaf

    def _flat_table(self) -> FlatTable | None:
        """The table, if all rows lie in its one buffer. Rows that were written later lie beside it."""
        table = self._table
        if not isinstance(table, FlatTable):
            return None
        if table.objects and (is_vmapped(self._codes) or bool((self._ids() >= table.fixed).any())):
            return None
        return table

    def _end_to_end(self, copy: bool = False) -> FlatTable | None:
        """Just these rows, end to end, if they lie in one buffer."""
        table = self._flat_table()
        if table is not None and self._in_order and not table.objects and not copy and table.is_tight():
            return table
        return None if table is None else table.take(self._readable().flatten() >> ROW_BITS, copy)

    def _holding(self, table: FlatTable) -> Self:
        """The inverse of `_end_to_end`."""
        leaf = self._with(_one_row_each(tuple(self._codes.shape)), table)
        leaf._in_order = True
        return leaf

    def _as_jagged(self) -> Any:
        if (flat := self._end_to_end(copy=True)) is None:
            rows = self._rows() or [self._blank]
            if not all([isinstance(row, Tensor) for row in rows]):  # some rows are absent
                return self
            flat = FlatTable.from_rows(rows, self._jagged - 1)
        return flat.as_jagged(len(self))

    def _join(self, parts: Sequence[Any], fn: Callable[[Sequence[Tensor]], Tensor]) -> Self:
        if all([part._table is self._table for part in parts]) or any([is_vmapped(part._codes) for part in parts]):
            return super()._join(parts, fn)
        flats = [part._end_to_end() for part in parts if part._flat_table() is not None]
        filled = [flat for flat in flats if flat.bounds[-1]] or flats[:1]  # empty rows fit any dtype
        if len(flats) < len(parts) or len({flat.row_kind() for flat in filled}) > 1:
            return super()._join(parts, fn)
        firsts = itertools.accumulate([flat.fixed for flat in flats[:-1]], initial=0)
        codes = [_one_row_each(p.batch_size) + (first << ROW_BITS) for p, first in zip(parts, firsts, strict=True)]
        values = torch.cat([flat.values for flat in filled], filled[0].dim)
        offsets = offsets_of(torch.cat([flat.bounds.diff() for flat in flats]))
        return self._with(fn(codes), FlatTable(values, offsets, filled[0].dim))

    def _groups(self, others: Sequence["Ragged"] = ()) -> list[Tensor]:
        """Flat positions, grouped so that in this leaf and in `others` each group lies in one block."""
        groups: dict[tuple[int, ...], list[int]] = {}
        ids = [to_list((leaf._readable() >> ROW_BITS).flatten()) for leaf in (self, *others)]
        for position, key in enumerate(zip(*ids, strict=True)):
            groups.setdefault(key, []).append(position)
        return [torch.tensor(group, device="cpu") for group in groups.values()]

    def _group(self, positions: Tensor) -> Any:
        """The dense entry for one of `_groups`."""
        codes = self._codes.flatten()[positions]
        return self._table.get([int(codes[0]) >> ROW_BITS])[0].rows(codes)

    def _regrouped(self, groups: Sequence[Tensor], entries: Sequence[Any]) -> Self:
        """The inverse of `_group`: a leaf like this one, made of one new entry for each group."""
        codes = torch.empty(self._codes.numel(), dtype=torch.int64, device="cpu")
        for i, positions in enumerate(groups):
            codes[positions] = torch.arange(i << ROW_BITS, (i << ROW_BITS) + len(positions), device="cpu")
        blocks = [Block(entry, (len(group),)) for entry, group in zip(entries, groups, strict=True)]
        return self._with(codes.view(self._codes.shape), Table(blocks))

    def _map(self, fn: LeafFn) -> Self:
        is_view = isinstance(fn, Viewing) and not torch.compiler.is_compiling() and transform_level() is None
        if is_view and all([entry is None or is_untracked(entry) for entry, _ in self._samples()]):
            return self._with(self._codes)  # there is nothing to detach, and writes must reach the source
        if (flat := self._end_to_end()) is not None:
            mapped = self._holding(FlatTable(fn(flat.values), flat.bounds, flat.dim))
        else:
            groups = self._groups()
            entries = [self._group(group) for group in groups]
            mapped = self._regrouped(
                groups, [e if e is None else e._map(fn) if isinstance(e, Entry) else fn(e) for e in entries]
            )
        if is_view:
            mapped._read_only = "it came from detach() or .data, and its source would not see the change"
        return mapped

    def _rows(self) -> list[Any]:
        """The entry in each position, in a flat list."""
        codes = self._readable().flatten()
        blocks = self._table.get(to_list(codes >> ROW_BITS))
        return [b.rows(codes[i]) if b.lead else b.entry for i, b in enumerate(blocks)]

    def _dense(self) -> Tensor:
        """The rows as one tensor, if they happen to agree in shape."""
        rows = self._rows()
        if not rows or not all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows):
            raise MismatchError(f"{self!r} has rows of different shapes. Call to_padded_tensor() on the tree first.")
        return torch.stack(rows).reshape((*self._codes.shape, *rows[0].shape))

    def _samples(self) -> list[tuple[Any, int]]:
        """Each block in use, as its entry and the number of that entry's leading dims."""
        if (table := self._flat_table()) is not None:
            return [(table.values, 0)]
        return [(block.entry, len(block.lead)) for block in self._used()[0]]

    @property
    def shape(self) -> Shape:
        """The batch size and then the feature shape, with -1 where rows differ."""
        if (table := self._flat_table()) is not None:
            return (*self._codes.shape, *table.row_kind()[2])
        shapes = [tuple(e.shape[n:]) for e, n in self._samples() if e is not None and not isinstance(e, Constant)]
        if len({len(shape) for shape in shapes}) > 1:
            return (*self._codes.shape, -1)
        return (*self._codes.shape, *(s[0] if len(set(s)) == 1 else -1 for s in zip(*shapes, strict=True)))

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that all rows share, or `None`."""
        dtypes = {entry.dtype for entry, _ in self._samples() if isinstance(entry, Tensor)}
        return dtypes.pop() if len(dtypes) == 1 else None

    @property
    def device(self) -> torch.device:
        """The device of the first row that has a tensor."""
        first = self._with(self._codes[(slice(1),) * self._codes.ndim])
        found: list[torch.device] = [entry.device for entry, _ in first._samples() if isinstance(entry, Tensor)]
        if not found and not is_vmapped(self._codes):
            self._map(lambda x: found.append(x.device) or x)  # type: ignore[func-returns-value]
        if not found:
            raise AttributeError("device")
        return found[0]

    def lengths(self) -> Tensor:
        """The length of each row, which is 0 where a row lacks the key.

        Returns:
            An int64 tensor on the CPU, shaped like the batch size.
        """
        if (table := self._flat_table()) is not None:
            if self._in_order and not table.objects and is_untracked(table.bounds) and table.is_tight():
                bounds = table.bounds.numpy()  # NumPy subtracts integers three times as fast
                return torch.from_numpy((bounds[1:] - bounds[:-1]).reshape(self._codes.shape))
            return table.segments(self._readable().flatten() >> ROW_BITS)[1].view(self._codes.shape)
        rows, dim = self._rows(), max(self._jagged - 1, 0)
        if not all([row is None or (isinstance(row, Tensor) and row.ndim) for row in rows]):
            raise TypeError("only rows that are tensors with at least one dim have a length.")
        lengths = [0 if row is None else row.shape[dim] for row in rows]
        return torch.tensor(lengths, dtype=torch.int64, device="cpu").view(self._codes.shape)

    def tolist(self) -> Any:
        """The rows, one by one.

        Returns:
            Their tensors, in lists nested as deep as the batch has dims, with `None` where a row lacks the key.
        """
        return to_nested_lists(self._rows(), tuple(self._codes.shape))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"ragged rows have no attribute {name!r}. Take one row, use tdfunc.map, or call to_padded_tensor() on the "
            "tree. Inside vmap, a jagged tensor is such rows too."
        )

    def _parts(self) -> tuple[list[tuple[Any, Shape]], Tensor, int, int, Flat | None]:
        """The arguments from which `restore_ragged` rebuilds this leaf. They hold no other rows than its own."""
        compact = self._map(lambda x: x if x.nbytes == x.untyped_storage().nbytes() else x.clone())
        table = compact._table
        flat = (table.values, table.bounds, table.dim) if isinstance(table, FlatTable) else None
        return [tuple(block) for block in table.objects], compact._codes, self._inner, self._jagged, flat

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_ragged, kept_for_spawn(self._parts())

    def __repr__(self) -> str:
        return f"Ragged([{', '.join('*' if size < 0 else str(size) for size in self.shape)}])"


def jagged_dim(tensor: Tensor) -> int:
    """The dim in which the rows of a jagged tensor differ."""
    return next(dim for dim, size in enumerate(tensor.shape) if not isinstance(size, int))


def is_jagged(entry: Any) -> bool:
    """Whether an entry is one of torch's nested tensors."""
    return isinstance(entry, Tensor) and entry.is_nested


def jagged_to_ragged(entry: Any, batch: Shape) -> Any:
    """Make a jagged tensor a `Ragged` for the length of a batch operation. Other entries pass."""
    if not batch or not is_jagged(entry):
        return entry
    dim, lengths = jagged_dim(entry), None if entry.lengths() is None else entry.lengths().to("cpu", torch.int64)
    leaf = Ragged._from_flat(
        FlatTable(entry.values(), entry.offsets().to("cpu", torch.int64), dim - 1, lengths), batch[:1]
    )
    leaf._jagged, leaf._blank, leaf._origin = dim, entry.values().narrow(dim - 1, 0, 0), entry
    return leaf


def as_ragged(entry: Any, lead: Shape) -> Ragged:
    """Any entry, or `None` for an absent one, as ragged rows over `lead`."""
    entry = jagged_to_ragged(entry, lead)
    if isinstance(entry, Ragged):
        return entry
    codes = torch.arange(math.prod(lead), device="cpu").reshape(lead)
    return Ragged._from_blocks([Block(entry, lead)], codes, inner=len(lead))


def restore_ragged(
    blocks: list[tuple[Any, Shape]], codes: Tensor, inner: int, jagged: int, flat: Flat | None = None
) -> Ragged:
    """Pickles name this function, so its place and arguments are fixed."""
    table = Table([Block(*block) for block in blocks]) if flat is None else FlatTable(flat[0], flat[1].cpu(), flat[2])
    leaf = Ragged._of(codes.cpu(), table)
    leaf._inner, leaf._jagged = inner, jagged
    return leaf


def is_dense(entry: Any) -> bool:
    """Whether an entry is an ordinary tensor."""
    return not isinstance(entry, Entry) and not is_jagged(entry)


# Telling that a row which was taken from ragged rows is no longer part of them. A write into ragged rows puts new rows
# in place of the old. A view that was taken earlier keeps the old row, while its dense leaves are still those of the
# source, so a write through it would land only in part.

#: For each row that was made for a view, a function that tells whether the source still holds it.
_IS_CURRENT = WeakTensorKeyDictionary()
#: For each row that was stacked by reference and then handed out itself, its codes and a weak reference to their table.
_LENT = WeakTensorKeyDictionary()
#: How often a write has put another tensor in the place of each jagged tensor.
_REPLACEMENTS = WeakTensorKeyDictionary()
_REPLACED = (
    "the source has replaced a ragged row since this view was taken, so the write would not reach that row. Index the "
    "source again, or clone() the view."
)


def watched_view(block: Block, leaf: Any, jagged: Tensor | None) -> Any:
    """The rows of a ragged `leaf`, which lie in this block and may be part of a `jagged` tensor, for writing."""
    row = block.view(leaf._codes)
    if not is_untracked(row) or leaf._read_only or hasattr(row, "stands_for_a_view"):
        return row
    if row is block.entry and not isinstance(leaf._table, FlatTable):
        _LENT[row] = leaf._codes, weakref.ref(leaf._table)
        return row
    row = row.detach()  # so that its own views name it as their base
    if jagged is not None:
        before = _REPLACEMENTS.get(jagged)
        _IS_CURRENT[row] = lambda: _REPLACEMENTS.get(jagged) == before
    else:
        then = leaf._with(leaf._codes.clone())  # a leaf, so that the table does not give its codes to other rows
        _IS_CURRENT[row] = lambda: torch.equal(leaf._codes, then._codes)
    return row


def note_replaced(jagged: Tensor) -> None:
    """Record that a write has put another tensor in the place of this one."""
    if not torch.compiler.is_compiling():
        _REPLACEMENTS[jagged] = _REPLACEMENTS.get(jagged, 0) + 1


def check_row_is_current(tensor: Tensor) -> None:
    """Refuse a write into a row that was made for a view, or into a part of one, if the source has replaced it."""
    if _IS_CURRENT.data:  # much quicker than asking the weak dict itself
        is_current = _IS_CURRENT.get(tensor if (base := view_base(tensor)) is None else base)
        if is_current is not None and not is_current():
            raise RuntimeError(_REPLACED)


def check_reaches_source(tensor: Tensor) -> None:
    """Refuse a write into rows that indexing had to copy, where it gives views of the tensors beside them."""
    base = None if torch.compiler.is_compiling() else view_base(tensor)
    if getattr(tensor, "stands_for_a_view", False) or getattr(base, "stands_for_a_view", False):
        raise RuntimeError(
            "this slice of ragged rows is a copy, so the write would not reach its source. Write through the source, "
            "as in td[index] = value, or clone() the slice."
        )


def _was_replaced(row: Tensor) -> bool:
    if (found := _LENT.get(row)) is None or (table := found[1]()) is None:
        return False
    return any([block.entry is not row for block in table.get((found[0] >> ROW_BITS).unique().tolist())])


def check_lent_rows(leaves: Iterable[object]) -> None:
    """Refuse a write into a tree that has both a replaced row which was stacked by reference, and views.

    The tree that was stacked has that very row too, and stays writable: its other leaves are no views of the stack.
    """
    if not torch.compiler.is_compiling() and _LENT:
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if any(map(_was_replaced, tensors)) and any([view_base(x) is not None and x not in _LENT for x in tensors]):
            raise RuntimeError(_REPLACED)
