"""Columns and ragged rows in files: written a piece at a time, and read when they are asked for."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import transform_level
from tdfunc.leaves.blocks import ROW_BITS, Block, FlatTable
from tdfunc.leaves.coded import Coded, Table, encoded_strings
from tdfunc.leaves.column import Column
from tdfunc.leaves.entry import to_list
from tdfunc.leaves.flat_rows import end_to_end
from tdfunc.leaves.ragged import Ragged
from tdfunc.leaves.segments import join_bytes
from tdfunc.storage.codec import arrays
from tdfunc.storage.codec.arrays import Array, array_of, cut, selected
from tdfunc.storage.codec.checks import damaged, reading
from tdfunc.storage.codec.descriptions import dumps, from_json, to_json
from tdfunc.typing import Shape

# The tables of columns and ragged rows whose values lie in files, and are read when they are asked for.

READ_ONLY = "strings and ragged rows in a store change only with tdfunc.update_store or tdfunc.save"
_OFFSETS_AT_ONCE = 1 << 20


class StoredTable(Table):
    """A table that another process can rebuild from its `arguments`, whose tensors are mapped.

    Opening a large one reads nothing, so its codes and offsets are checked as they are used. `source` is the file or
    folder to blame.
    """

    arguments: tuple[Any, ...]
    source: str

    def check_ids(self, ids: np.ndarray) -> None:
        if ids.size and not 0 <= ids.min() <= ids.max() < self.fixed:
            raise damaged(self.source, "it names a row that it lacks")

    def bounds_of(self, ids: np.ndarray, offsets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Where the rows with these ids start and end."""
        self.check_ids(ids)
        starts, ends = offsets[ids], offsets[ids + 1]
        if ids.size and (starts.min() < 0 or ends.max() > offsets[-1] or (ends < starts).any()):
            raise damaged(self.source, "the offsets of its rows do not rise")
        return torch.from_numpy(starts), torch.from_numpy(ends)

    def get(self, ids: Sequence[int]) -> list[Any]:
        if len(ids) and not 0 <= min(ids) <= max(ids) < len(self):
            raise damaged(self.source, "it names a row that it lacks")
        return super().get(ids)


class TextTable(StoredTable):
    """Strings in mapped UTF-8."""

    def __init__(self, text: Tensor, offsets: Tensor, source: str) -> None:
        super().__init__((), (text.numpy(), offsets.numpy()))
        self.arguments, self.source = (text, offsets, source), source

    def text_bounds(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.bounds_of(ids, self.offsets)

    def _read(self, ids: Sequence[int]) -> list[Any]:
        at, size = self.offsets.data, len(self.text)
        with reading(self.source):
            if not all([0 <= at[i] <= at[i + 1] <= size for i in ids]):
                raise ValueError("the offsets of its rows do not rise")
            return super()._read(ids)


class JsonTable(TextTable):
    """Any values, as JSON in mapped UTF-8."""

    reads_text = False

    def _read(self, ids: Sequence[int]) -> list[Any]:
        with reading(self.source):
            return [from_json(json.loads(text)) for text in super()._read(ids)]


class RowTable(FlatTable, StoredTable):
    """Mapped rows that differ in their first dim only."""

    def __init__(self, values: Tensor, offsets: Tensor, source: str) -> None:
        super().__init__(values, offsets)
        self.arguments, self.source, self._offsets = (values, offsets, source), source, offsets.numpy()
        self._is_checked = False

    def segments(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        numbers = ids.numpy() if transform_level() is None else np.array(to_list(ids), np.int64)
        starts, ends = self.bounds_of(numbers, self._offsets)
        return starts, ends - starts

    def is_tight(self) -> bool:
        """Whoever asks goes on to use all the offsets."""
        if not self._is_checked:
            check_offsets(self._offsets, self.source)
            self._is_checked = True
        return super().is_tight()


def check_offsets(offsets: np.ndarray, source: str) -> None:
    """Refuse offsets that do not rise from zero."""
    for start in range(0, len(offsets), _OFFSETS_AT_ONCE):
        piece = offsets[start : start + _OFFSETS_AT_ONCE + 1]
        if piece[0] < 0 or (piece[1:] < piece[:-1]).any():
            raise damaged(source, "the offsets of its rows do not rise")


class Pack(NamedTuple):
    """Tensors of one dtype and rank, end to end in `values`. Each is a block, with `lead` dims of rows."""

    values: Tensor
    starts: Tensor
    shapes: Tensor
    lead: int = 1

    def block(self, i: int) -> Block:
        shape = tuple(self.shapes[i].tolist())
        return Block(self.values.narrow(0, int(self.starts[i]), math.prod(shape)).view(shape), shape[: self.lead])


class BlockTable(StoredTable):
    """The blocks of some packs, and `others`: in the given `order`, or else each pack in turn and then the others."""

    reads_text = False

    def __init__(self, packs: Sequence[Pack], others: Sequence[Block], order: Tensor | None, source: str) -> None:
        super().__init__()
        self.arguments, self.source = (packs, others, order, source), source
        self.fixed = sum([len(pack.starts) for pack in packs]) + len(others) if order is None else len(order)

    def _read(self, ids: Sequence[int]) -> list[Any]:
        with reading(self.source):
            return [self._block(i) for i in ids]

    def _block(self, i: int) -> Block:
        packs, others, order, _ = self.arguments
        if order is not None:
            pack, i = divmod(int(order[i]), 1 << ROW_BITS)
            return packs[pack - 1].block(i) if pack else others[i]
        for pack in packs:
            if i < len(pack.starts):
                return pack.block(i)
            i -= len(pack.starts)
        return others[i]


# The bytes of columns and ragged rows, a piece at a time, so that leaves larger than memory can be stored.

_ROWS_AT_ONCE = 16384


class Segments:
    """The rows of a leaf, or some `rows` of it, to be laid end to end. Their items share a dtype and a shape."""

    def __init__(self, leaf: Coded, rows: Tensor | None, dtype: torch.dtype, item: Shape = ()) -> None:
        self.codes, self.rows, self.dtype, self.item = leaf._readable(), rows, dtype, item
        self.shape = selected(self.codes.shape, rows)

    def _lengths(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def _bytes(self, codes: Tensor) -> Iterable[Any]:
        raise NotImplementedError

    def _chunks(self) -> Iterator[Tensor]:
        parts = [self.codes] if self.rows is None else (self.codes[rows] for rows in self.rows.split(_ROWS_AT_ONCE))
        return (codes.flatten() for part in parts for codes in cut(part, _ROWS_AT_ONCE) if codes.numel())

    def numbers(self, first: int, shift: int = 0) -> Array:
        """Codes that count the rows from `first`."""
        stop = first + math.prod(self.shape)
        if stop >= 1 << 63 - shift:
            raise ValueError(f"a stored leaf holds fewer than {1 << 63 - shift} ragged rows. Split the store.")
        spans = ((start, min(start + _ROWS_AT_ONCE, stop)) for start in range(first, stop, _ROWS_AT_ONCE))
        return Array(torch.int64, self.shape, (np.arange(*span, dtype=np.int64) << shift for span in spans))

    def offsets(self, first: int | None) -> Array:
        """Where each row ends, after `first` items that are stored already. With `None`, a zero comes before them."""

        def pieces() -> Iterator[np.ndarray]:
            ends = np.full(1, first or 0, np.int64)
            if first is None:
                yield ends
            for codes in self._chunks():
                yield (ends := ends[-1] + self._lengths(codes).cumsum(0).numpy())

        return Array(torch.int64, (math.prod(self.shape) + (first is None),), pieces())

    def values(self) -> tuple[Array, int]:
        """The items of all rows, and the length of the longest row."""
        width, total, longest = math.prod(self.item) * self.dtype.itemsize, 0, 0
        for lengths in map(self._lengths, self._chunks()):
            total, longest = total + int(lengths.sum()), max(longest, int(lengths.max()))

        def pieces() -> Iterator[Any]:
            for codes in self._chunks():
                lengths = self._lengths(codes)
                piece = (lengths.cumsum(0) - lengths) * width // arrays.PIECE_BYTES
                for part in codes.split(piece.unique_consecutive(return_counts=True)[1].tolist()):
                    yield from self._bytes(part)

        return Array(self.dtype, (total, *self.item), pieces()), longest


class RaggedSegments(Segments):
    """Ragged rows that have a `flat_kind`."""

    def __init__(self, leaf: Ragged, rows: Tensor | None, dtype: torch.dtype, item: Shape) -> None:
        super().__init__(leaf, rows, dtype, item)
        self.leaf = leaf
        for entry, _ in leaf._samples():
            array_of(entry)  # raises now if it cannot be stored

    def _lengths(self, codes: Tensor) -> Tensor:
        return self.leaf._with(codes).lengths()

    def _bytes(self, codes: Tensor) -> Iterable[Any]:
        return arrays.pieces_of([end_to_end(self.leaf._with(codes)).values])


class TextSegments(Segments):
    """A column as UTF-8: its strings themselves, or if `is_json` (by default, if need be) its values as JSON."""

    def __init__(self, column: Column, rows: Tensor | None, is_json: bool = False) -> None:
        super().__init__(column, rows, torch.uint8)
        self.table, stored_json = column._table, isinstance(column._table, JsonTable) and not column._table.objects
        self.is_json = is_json or stored_json or not (self.table.is_text or all(map(self._has_strings, self._chunks())))
        self.is_encoded = stored_json if self.is_json else self.table.is_text

    def _has_strings(self, codes: Tensor) -> bool:
        return set(map(type, self.table.get(codes.tolist()))) <= {str, type(None)}

    def _encoded(self, codes: Tensor) -> list[bytes]:
        values = self.table.get(codes.tolist())
        return [dumps(to_json(value)) for value in values] if self.is_json else encoded_strings(values)

    def _lengths(self, codes: Tensor) -> Tensor:
        if not self.is_encoded:
            return torch.tensor(list(map(len, self._encoded(codes))), device="cpu")
        starts, ends = self.table.text_bounds(codes.numpy())
        return ends - starts

    def _bytes(self, codes: Tensor) -> Iterable[Any]:
        if not self.is_encoded:
            return [b"".join(self._encoded(codes))]
        return [join_bytes(self.table.text.data, *self.table.text_bounds(codes.numpy()))]
