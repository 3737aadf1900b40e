"""Ragged rows: leaves whose rows differ in shape, or are absent, and torch's jagged tensors."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tdfunc._torch import is_vmapped, shares_memory, transform_level
from tdfunc.errors import MismatchError
from tdfunc.leaves.base import Entry, LeafFn, kept_for_spawn, move, take
from tdfunc.leaves.coded import Coded, Table
from tdfunc.leaves.column import to_nested_lists
from tdfunc.leaves.constant import Constant
from tdfunc.typing import Shape

_BITS = 32


_OFFSETS: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


def _offsets(lengths: Shape, device: torch.device) -> Tensor:
    """One tensor for all leaves with these lengths, since torch combines only jagged tensors that share it."""
    key = lengths, device, torch.is_inference_mode_enabled(), transform_level()
    return _OFFSETS.setdefault(key, torch.tensor([0, *lengths], device=device).cumsum(0))


class Block(NamedTuple):
    """Rows that are alike: a tensor, any other entry, or `None` for absent rows, with leading dims `lead`."""

    entry: Any
    lead: Shape

    def rows(self, codes: Tensor) -> Any:
        """The rows that the low bits of `codes` name. Evenly spaced ones are a view."""
        rows, shape, n, total = codes & (1 << _BITS) - 1, tuple(codes.shape), len(self.lead), math.prod(self.lead)
        flat = rows.flatten().tolist()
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


class Ragged(Coded):
    """Rows that differ in shape, as `tdfunc.lazy_stack` makes them. Indexing down to one row gives its tensor.

    A code names a `Block` in its high bits and a row of that block in the low ones.
    """

    _shift = _BITS
    #: The stacked trees had this many batch dims. A result with no more, all from one block, is dense again.
    _inner = 0
    #: If not 0, a result with one batch dim is a jagged tensor, which is ragged in this dim.
    _jagged = 0
    #: A jagged row of length 0, which tells the other dims when no row is left.
    _blank: Tensor | None = None

    @classmethod
    def _from_blocks(cls, blocks: Sequence[Block], codes: Tensor, inner: int = 0, jagged: int = 0) -> Self:
        leaf = cls._of(codes, Table(blocks))
        leaf._inner, leaf._jagged = inner, jagged
        return leaf

    @classmethod
    def _from_rows(cls, rows: Sequence[Any], shape: Shape) -> Self:
        """One tensor, other entry or `None` for each position of `shape`."""
        codes = torch.arange(len(rows), device="cpu").reshape(shape) << _BITS
        return cls._from_blocks([Block(row, ()) for row in rows], codes)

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
            leaf = leaf._map(torch.clone)
            codes = leaf._codes
        if codes.ndim <= self._inner:
            ids = (codes >> _BITS).unique().tolist() if codes.ndim else [int(codes) >> _BITS]
            if len(ids) == 1:
                return leaf._table.get(ids)[0].rows(codes)
            leaf._inner = codes.ndim - 1
        return leaf

    def _as_jagged(self) -> Any:
        rows, dim = self._rows(), self._jagged - 1
        pieces = rows or [self._blank]
        if not all([isinstance(piece, Tensor) for piece in pieces]):  # some rows are absent
            return self
        offsets = _offsets(tuple([row.shape[dim] for row in rows]), pieces[0].device)
        longest = max(piece.shape[dim] for piece in pieces)
        return torch.nested.nested_tensor_from_jagged(
            torch.cat(pieces, dim), offsets, jagged_dim=self._jagged, max_seqlen=longest
        )

    def _groups(self, others: Sequence["Ragged"] = ()) -> list[Tensor]:
        """Flat positions, grouped so that in this leaf and in `others` each group lies in one block."""
        groups: dict[tuple[int, ...], list[int]] = {}
        ids = [(leaf._readable() >> _BITS).flatten().tolist() for leaf in (self, *others)]
        for position, key in enumerate(zip(*ids, strict=True)):
            groups.setdefault(key, []).append(position)
        return [torch.tensor(group, device="cpu") for group in groups.values()]

    def _group(self, positions: Tensor) -> Any:
        """The dense entry for one of `_groups`."""
        codes = self._codes.flatten()[positions]
        return self._table.get([int(codes[0]) >> _BITS])[0].rows(codes)

    def _regrouped(self, groups: Sequence[Tensor], entries: Sequence[Any]) -> Self:
        """The inverse of `_group`: a leaf like this one, made of one new entry for each group."""
        codes = torch.empty(self._codes.numel(), dtype=torch.int64, device="cpu")
        for i, positions in enumerate(groups):
            codes[positions] = torch.arange(i << _BITS, (i << _BITS) + len(positions))
        blocks = [Block(entry, (len(group),)) for entry, group in zip(entries, groups, strict=True)]
        return self._with(codes.view(self._codes.shape), Table(blocks))

    def _map(self, fn: LeafFn) -> Self:
        groups = self._groups()
        entries = [self._group(group) for group in groups]
        return self._regrouped(
            groups, [e if e is None else e._map(fn) if isinstance(e, Entry) else fn(e) for e in entries]
        )

    def _rows(self) -> list[Any]:
        """The entry in each position, in a flat list."""
        codes = self._readable().flatten()
        blocks = self._table.get((codes >> _BITS).tolist())
        return [b.rows(codes[i]) if b.lead else b.entry for i, b in enumerate(blocks)]

    def _dense(self) -> Tensor:
        """The rows as one tensor, if they happen to agree in shape."""
        rows = self._rows()
        if not rows or not all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows):
            raise MismatchError(f"{self!r} has rows of different shapes. Call to_padded_tensor() on the tree first.")
        return torch.stack(rows).reshape((*self._codes.shape, *rows[0].shape))

    def _samples(self) -> list[tuple[Any, int]]:
        """Each block in use, as its entry and the number of that entry's leading dims."""
        return [(block.entry, len(block.lead)) for block in self._used()[0]]

    @property
    def shape(self) -> Shape:
        """The batch size and then the feature shape, with -1 where rows differ."""
        shapes = [tuple(e.shape[n:]) for e, n in self._samples() if e is not None and not isinstance(e, Constant)]
        if len({len(shape) for shape in shapes}) > 1:
            return (*self._codes.shape, -1)
        return (*self._codes.shape, *(s[0] if len(set(s)) == 1 else -1 for s in zip(*shapes, strict=True)))

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that all rows share, or `None`."""
        dtypes = {entry.dtype for entry, _ in self._samples() if isinstance(entry, Tensor)}
        return dtypes.pop() if len(dtypes) == 1 else None

    def tolist(self) -> Any:
        """The rows' tensors in nested lists, with `None` where a row lacks the key."""
        return to_nested_lists(self._rows(), tuple(self._codes.shape))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"ragged rows have no attribute {name!r}. Take one row, use tdfunc.map, or call to_padded_tensor() on the "
            "tree. Inside vmap, a jagged tensor is such rows too."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        compact = self._map(lambda x: x if x.nbytes == x.untyped_storage().nbytes() else x.clone())
        blocks = [tuple(block) for block in compact._table.objects]
        return restore_ragged, kept_for_spawn((blocks, compact._codes, self._inner, self._jagged))

    def __repr__(self) -> str:
        return f"Ragged([{', '.join('*' if size < 0 else str(size) for size in self.shape)}])"


class JaggedTable(Table):
    """The rows of a jagged tensor, cut out when they are asked for."""

    def __init__(self, tensor: Any) -> None:
        super().__init__()
        self.tensor = tensor

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def get(self, ids: Sequence[int]) -> list[Any]:
        values, offsets, lengths = self.tensor.values(), self.tensor.offsets(), self.tensor.lengths()
        at, dim = torch.tensor(ids, dtype=torch.int64), jagged_dim(self.tensor) - 1
        starts = offsets[at]
        sizes = offsets[at + 1] - starts if lengths is None else lengths[at]
        return [Block(values.narrow(dim, *cut), ()) for cut in zip(starts.tolist(), sizes.tolist(), strict=True)]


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
    leaf = Ragged._of(torch.arange(batch[0], device="cpu") << _BITS, JaggedTable(entry))
    leaf._jagged = jagged_dim(entry)
    leaf._blank = entry.values().narrow(leaf._jagged - 1, 0, 0)
    return leaf


def as_ragged(entry: Any, lead: Shape) -> Ragged:
    """Any entry, or `None` for an absent one, as ragged rows over `lead`."""
    entry = jagged_to_ragged(entry, lead)
    if isinstance(entry, Ragged):
        return entry
    codes = torch.arange(math.prod(lead), device="cpu").reshape(lead)
    return Ragged._from_blocks([Block(entry, lead)], codes, inner=len(lead))


def restore_ragged(blocks: list[tuple[Any, Shape]], codes: Tensor, inner: int, jagged: int) -> Ragged:
    """Pickles name this function, so its place and arguments are fixed."""
    return Ragged._from_blocks([Block(*block) for block in blocks], codes.cpu(), inner, jagged)


def is_dense(entry: Any) -> bool:
    """Whether an entry is an ordinary tensor."""
    return not isinstance(entry, Entry) and not is_jagged(entry)
