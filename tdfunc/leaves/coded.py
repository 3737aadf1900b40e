"""Leaves that are an integer tensor of row codes, and the tables in which they look those up."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import is_vmapped, shares_memory
from tdfunc.leaves.entry import Leaf, LeafFn, Rename, SplitFn, to_list
from tdfunc.leaves.plain import is_only_memory, signed
from tdfunc.typing import Shape

# Runs of a flat buffer, such as a table's strings or ragged rows, gathered with no Python call for each run.

#: From this mean size on, copying each segment as a whole beats making an index of all elements.
_LONG_BYTES = 96
#: With many more alive, the garbage collector would start to run.
_SLICES_AT_ONCE = 512


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each segment starts when they lie end to end, and then where the last one ends."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _positions(starts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The place of each element of some segments."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    return shifts.repeat_interleave(lengths, output_size=total) + torch.arange(total, device="cpu")


def join_bytes(memory: memoryview, starts: Tensor, ends: Tensor) -> bytearray:
    """The slices `memory[start:end]`, end to end."""
    if len(starts) and torch.equal(starts[1:], ends[:-1]):
        return bytearray(memory[int(starts[0]) : int(ends[-1])])
    if (total := int((lengths := ends - starts).sum())) <= _LONG_BYTES // 4 * len(starts):
        return bytearray(np.frombuffer(memory, np.uint8)[_positions(starts, lengths, total).numpy()].data)
    joined, slices = bytearray(), map(memory.__getitem__, map(slice, starts.tolist(), ends.tolist()))
    for _ in range(0, len(starts), _SLICES_AT_ONCE):
        joined += b"".join(itertools.islice(slices, _SLICES_AT_ONCE))
    return joined


def gather_segments(values: Tensor, starts: Tensor, lengths: Tensor, dim: int = 0) -> Tensor:
    """A copy of the segments `values.narrow(dim, start, length)`, end to end. `starts` and `lengths` are on the CPU."""
    total = int(lengths.sum())
    if dim == 0 and is_only_memory(values) and values.is_cpu and values.is_contiguous() and values.numel():
        width = values.nbytes // len(values)
        if total * width > _LONG_BYTES * len(starts):
            memory = values.view(-1).view(torch.uint8).numpy().data
            joined = join_bytes(memory, starts * width, (starts + lengths) * width)
            return torch.frombuffer(joined, dtype=values.dtype).view(total, *values.shape[1:]).data
    bits = signed(values)
    gathered = bits[(slice(None),) * dim + (_positions(starts, lengths, total),)]
    return gathered if bits is values else gathered.view(values.dtype)


# Tables, and the leaves over them.

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread that held the lock does not exist in a forked worker
    os.register_at_fork(after_in_child=_renew_lock)


def ids_held() -> contextlib.AbstractContextManager[object]:
    """While this is open, no other thread frees or hands out an id of any table."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _lock


#: The text of `None` among strings. It is not UTF-8, so no string has it.
GAP_TEXT = b"\xff"
_NO_TEXT = np.zeros(0, np.uint8), np.zeros(1, np.int64)
#: From this many values in each table on, copying their bytes beats decoding them.
_MANY = 128


class Table:
    """Values by id. Every leaf derived from another shares its table, so an id in use never changes meaning.

    The first ids are strings or `None`, in UTF-8 `text` cut at `offsets`, which forked workers share. The rest are
    `objects`.
    """

    #: Whether the first ids are those strings. A subclass may give them another meaning.
    reads_text: ClassVar[bool] = True

    def __init__(self, objects: Sequence[Any] = (), strings: tuple[np.ndarray, np.ndarray] = _NO_TEXT) -> None:
        self.text, self.offsets = strings
        #: How many ids come before the objects. `_read` gives their values.
        self.fixed = len(self.offsets) - 1
        self.objects = list(objects)
        #: The leaves that use this table, or `None` once compiled code has made some that cannot be tracked.
        self.users: weakref.WeakValueDictionary[int, Any] | None = None
        if not torch.compiler.is_compiling():
            self.users = weakref.WeakValueDictionary()
            #: Codes that a write has been given and may not have stored yet, by their `id` and their leaf's `_shift`.
            self.pending: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()
        self._free: list[int] = []
        self._collect_at = 0

    @staticmethod
    def of(values: Sequence[Any]) -> "Table":
        """A table in which `values[i]` has the id `i`."""
        if not all(type(value) is str or value is None for value in values) or not any(map(_is_string, values)):
            return Table(values)
        encoded = encoded_strings(values)
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return Table((), (np.frombuffer(bytearray().join(encoded), np.uint8), offsets))

    def __len__(self) -> int:
        return self.fixed + len(self.objects)

    def get(self, ids: Sequence[int]) -> list[Any]:
        """The values with these ids."""
        fixed = self.fixed
        if not fixed:
            return [self.objects[i] for i in ids]
        if not self.objects:
            return self._read(ids)
        read = iter(self._read([i for i in ids if i < fixed]))
        return [next(read) if i < fixed else self.objects[i - fixed] for i in ids]

    def _read(self, ids: Sequence[int]) -> list[Any]:
        text, at = self.text.data, self.offsets.data
        try:
            return [str(text[at[i] : at[i + 1]], "utf-8", "surrogatepass") for i in ids]
        except UnicodeDecodeError:
            pieces = (text[at[i] : at[i + 1]] for i in ids)
            return [None if piece == GAP_TEXT else str(piece, "utf-8", "surrogatepass") for piece in pieces]

    def text_bounds(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        """Where the values with these ids start and end in `text`."""
        return torch.from_numpy(self.offsets[ids]), torch.from_numpy(self.offsets[ids + 1])

    def text_gaps(self, ids: np.ndarray) -> np.ndarray:
        """Which of these ids in `text` stand for `None`."""
        starts, ends = self.text_bounds(ids)
        gaps = (ends - starts == 1).numpy()
        gaps[gaps] = self.text[starts.numpy()[gaps]] == GAP_TEXT[0]
        return gaps

    @property
    def is_text(self) -> bool:
        """Whether all values are the strings and gaps in `text`, which can be told without reading them."""
        return self.reads_text and not self.objects

    def add(self, values: Sequence[Any]) -> list[int]:
        """Store `values` for a write in place, and return their ids. Call this inside `ids_held`."""
        if len(self._free) < len(values) and len(self.objects) >= self._collect_at:
            self._collect()
        slots = []
        for value in values:
            if not self._free:
                self._free.append(len(self.objects))
                self.objects.append(None)
            slots.append(self._free.pop())
            self.objects[slots[-1]] = value
        return [self.fixed + slot for slot in slots]

    def _collect(self) -> None:
        """Free the objects that no live leaf refers to, seldom enough that a write costs O(1) on average."""
        if self.users is None:
            return
        # Ids on their way into a leaf are read first, so that they are seen even if they arrive meanwhile.
        pending = [codes.flatten() >> shift for (_, shift), codes in list(self.pending.items())]
        leaves = [reference() for reference in self.users.valuerefs()]  # one step, so other threads may add leaves
        ids = torch.cat(pending + [leaf._ids().flatten() for leaf in leaves if leaf is not None])
        used = set(to_list(ids[ids >= self.fixed] - self.fixed))
        self._free = [slot for slot in range(len(self.objects)) if slot not in used]
        for slot in self._free:
            self.objects[slot] = None
        self._collect_at = 2 * len(used) + len(ids) // 16 + 16

    def extended(self, values: Sequence[Any]) -> "Table":
        """A new table with the same ids and then `values`. The strings in `text` are shared, not copied."""
        table = object.__new__(type(self))
        vars(table).update(vars(self))
        Table.__init__(table, [*self.objects, *values], (self.text, self.offsets))
        table.fixed = self.fixed
        return table

    def strings(self, ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """The UTF-8 bytes of these sorted ids end to end, and their lengths. `None` unless all are strings."""
        cut = int(torch.searchsorted(ids, self.fixed))
        if cut and not self.reads_text:
            return None
        rest = Table.of(self.get(ids[cut:].tolist()))
        if rest.objects:
            return None
        starts, ends = self.text_bounds(ids[:cut].numpy())
        text, lengths = _as_tensor(self.text), ends - starts
        if cut and int(ids[cut - 1] - ids[0]) == cut - 1:
            text = text[int(starts[0]) : int(ends[-1])]
        else:
            text = gather_segments(text, starts, lengths)
        if not rest.fixed:
            return text, lengths
        return torch.cat([text, _as_tensor(rest.text)]), torch.cat([lengths, _as_tensor(rest.offsets).diff()])

    @staticmethod
    def merged(tables: Sequence["Table"], ids: Sequence[Tensor]) -> "Table":
        """A table of the values with these sorted ids in each of `tables`, in turn. Strings are copied as bytes."""
        if sum(map(len, ids)) >= _MANY * len(tables):
            pieces = [table.strings(used) for table, used in zip(tables, ids, strict=True)]
            if len(strings := [piece for piece in pieces if piece is not None]) == len(pieces):
                text, lengths = map(torch.cat, zip(*strings, strict=True))
                return Table((), (text.numpy(), offsets_of(lengths).numpy()))
        values = [table.get(used.tolist()) for table, used in zip(tables, ids, strict=True)]
        return Table.of(list(itertools.chain.from_iterable(values)))


def _is_string(value: object) -> bool:
    return type(value) is str


def encoded_strings(values: Sequence[str | None]) -> list[bytes]:
    """Strings and gaps as a table's text holds them."""
    return [GAP_TEXT if value is None else value.encode("utf-8", "surrogatepass") for value in values]


def _as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class Coded(Leaf):
    """The common part of columns and ragged rows: codes on the CPU, and a table.

    Batch operations act on the codes as on any tensor. Only joins and writes look at tables.
    """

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
