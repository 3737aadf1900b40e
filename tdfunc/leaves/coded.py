"""Leaves that are an integer tensor of row codes plus a table.

Batch operations act on the codes as on any tensor. Only joins and writes look at tables.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tdfunc._torch import is_vmapped, shares_memory
from tdfunc.leaves.base import Leaf, LeafFn, Rename, SplitFn, to_list
from tdfunc.leaves.table import Table as Table
from tdfunc.leaves.table import ids_held
from tdfunc.typing import Shape


class Coded(Leaf):
    """The common part of columns and ragged rows. The codes stay on the CPU."""

    #: A code is `id << _shift`, plus low bits that the subclass may use.
    _shift: ClassVar[int] = 0
    _codes: Tensor
    _table: Table
    #: Why this leaf and its views must not be written into, if they must not.
    _read_only: str | None = None

    @classmethod
    def _of(cls, codes: Tensor, table: Table) -> Self:
        leaf = object.__new__(cls)
        leaf._bind(codes, table)
        return leaf

    def _bind(self, codes: Tensor, table: Table) -> None:
        self._codes, self._table = codes, table
        if torch.compiler.is_compiling():
            table.users = None
        elif table.users is not None and not is_vmapped(codes):
            table.users[id(self)] = self

    def _with(self, codes: Tensor, table: Table | None = None) -> Self:
        """A leaf like this one, with other codes."""
        leaf = self._of(codes, self._table if table is None else table)
        if self._read_only and shares_memory(codes, self._codes):
            leaf._read_only = self._read_only
        return leaf

    def _settle(self, codes: Tensor) -> Any:
        """What a batch operation that gave `codes` puts in its result."""
        return self._with(codes)

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Any:
        return self._settle(fn(self._codes))

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        return [self._settle(codes) for codes in fn(self._codes)]

    def _lead_shape(self) -> Shape:
        return tuple(self._codes.shape)

    def _ids(self) -> Tensor:
        return self._codes >> self._shift if self._shift else self._codes

    def _readable(self) -> Tensor:
        if is_vmapped(self._codes):
            raise RuntimeError(
                "inside vmap, strings and ragged rows can be moved and returned but not read, since one call stands "
                "for every row. Turn them into tensors first, or loop over the rows."
            )
        return self._codes

    def _used(self) -> tuple[list[Any], Tensor]:
        """The table values in use, and codes that refer to that list."""
        if is_vmapped(self._codes):
            return self._table.get(range(len(self._table))), self._codes
        ids = self._ids()
        used, position = ids.unique(return_inverse=True) if ids.ndim else (ids[None], torch.zeros_like(ids))
        return self._table.get(to_list(used)), self._codes + ((position - ids) << self._shift)

    def _join(self, parts: Sequence["Coded"], fn: Callable[[Sequence[Tensor]], Tensor]) -> Self:
        """Apply `fn` to the codes of `parts`. Different tables are merged, keeping only the values in use."""
        if all(part._table is self._table for part in parts):
            return self._with(fn([part._codes for part in parts]))
        values: list[Any] = []
        codes = []
        for part in parts:
            used, local = part._used()
            codes.append(local + (len(values) << self._shift))
            values += used
        return self._with(fn(codes), Table.of(values))

    def _import(self, source: "Coded") -> Tensor:
        """Codes that mean in this leaf's table what `source` holds. They stay valid while the result is alive."""
        table = self._table
        with ids_held():
            if source._table is table:
                codes = source._codes.clone()
            else:
                used, local = source._used()
                position, ids = local >> self._shift, torch.tensor(table.add(used), dtype=torch.int64, device="cpu")
                codes = local + ((ids[position] - position) << self._shift)
            if table.users is not None:
                table.pending[id(codes), self._shift] = codes
        return codes

    @property
    def batch_size(self) -> torch.Size:
        """The dims that hold one value for each position."""
        return self._codes.shape

    def __len__(self) -> int:
        return len(self._codes)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._settle(self._codes[index])

    def __copy__(self) -> Self:
        return self._with(self._codes)
