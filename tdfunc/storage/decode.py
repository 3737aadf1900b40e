"""From a description, which may be damaged, to a tree of mapped leaves.

Columns and ragged rows get tables whose values lie in the files, and are read when they are asked for.
"""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import transform_level
from tdfunc.core.node import Node
from tdfunc.leaves.coded import Coded, Table
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.constant import UnbatchedTensor
from tdfunc.leaves.entry import to_list
from tdfunc.leaves.ragged import ROW_BITS, Block, FlatTable, Ragged
from tdfunc.storage.arrays import Stored
from tdfunc.storage.descriptions import (
    Build,
    build_constant,
    build_node,
    check_node,
    check_stored_depth,
    damaged,
    field,
    from_json,
    reading,
    repacked,
)

Fetch: TypeAlias = Callable[[Stored], Tensor]

#: The name of a generation may end in the number of its arrays, which tells just which files a save made.
GENERATION = re.compile(r"tdfunc-[0-9a-f]{16}(?:-([0-9]{1,5}))?")
NUMBERED = re.compile(r"(0|[1-9][0-9]{0,8})\.npy")
#: Codes and offsets of up to this size are compared with their checksums as a store opens.
_CHECKED_BYTES = 1 << 16
_FILE = re.compile(rf"(\.\./{GENERATION.pattern}/)?{NUMBERED.pattern}")
READ_ONLY = "strings and ragged rows in a store change only with tdfunc.update_store or tdfunc.save"
_OFFSETS_AT_ONCE = 1 << 20


class Request(NamedTuple):
    """How to open a path."""

    build: Build
    #: Whether writes into the tensors are to reach the files.
    shared: bool = False
    allow_pickle: bool = False
    #: Whether the files inside a folder may be links.
    follow: bool = False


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
            _check_offsets(self._offsets, self.source)
            self._is_checked = True
        return super().is_tight()


def _check_offsets(offsets: np.ndarray, source: str) -> None:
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


def stored_array(found: Any) -> Stored:
    """The array that `found` describes, which lies in the store's own generations."""
    stored = Stored.described(found)
    if not _FILE.fullmatch(stored.file):
        raise ValueError(f"it names the file {stored.file!r}, which is outside its own numbered files")
    return stored


def _read_only(leaf: Coded) -> Coded:
    leaf._read_only = READ_ONLY
    return leaf


class Decoder:
    """The inverse of `Encoder`. It reads little of each file, but for packed trees and a jagged tensor's offsets.

    Args:
        fetch: Maps an array.
        build: Makes the nodes.
        source: What to blame for damage that shows only when rows are read.
        checksums: The CRC-32 of each file that has one.
    """

    def __init__(
        self, fetch: Fetch, build: Build, source: str = "a store", checksums: Mapping[str, int] | None = None
    ) -> None:
        self.fetch, self.build, self.source, self.checksums = fetch, build, source, checksums or {}
        self._mapped: dict[str, tuple[Stored, Tensor, bool]] = {}
        self._has_packed = False

    def tree(self, found: Any, pack: bool = True) -> Node:
        """The tree that `found` describes. Packing copies tensors into memory, so a writable tree is never `pack`ed."""
        node = self._node(found, 1)
        return repacked(node, found) if pack and self._has_packed else node

    def _node(self, found: Any, depth: int) -> Node:
        check_stored_depth(depth)
        data = {key: self.entry(entry, depth) for key, entry in field(found, "entries", dict).items()}
        self._has_packed |= "packed" in found
        return build_node(found, data, self.build, depth == 1)

    def _array(
        self, found: Any, dtype: torch.dtype | None = None, ndim: int | None = None, shared: bool = False
    ) -> Tensor:
        stored = stored_array(found)
        name = stored.file
        if name not in self._mapped:
            self._mapped[name] = stored, self.fetch(stored), shared
        elif not (shared and self._mapped[name][2]):
            raise ValueError(f"it names {name} twice, and only the offsets of jagged tensors share a file")
        if (
            dtype not in (None, stored.dtype)
            or ndim not in (None, len(stored.shape))
            or self._mapped[name][0] != stored
        ):
            raise ValueError(f"{name} has the wrong dtype or shape for its place")
        return self._mapped[name][1]

    def _index(self, found: Any, ndim: int | None = None, shared: bool = False) -> Tensor:
        """An array of codes, offsets or sizes, in which one wrong bit would misplace whole rows."""
        array = self._array(found, torch.int64, ndim, shared)
        if array.nbytes <= _CHECKED_BYTES and (checksum := self.checksums.get(found["file"])) is not None:
            if zlib.crc32(array.numpy().tobytes()) != checksum:
                raise ValueError(f"the bytes of {found['file']} differ from those that were written")
        return array

    def entry(self, found: Any, depth: int = 1) -> Any:
        """The leaf or child that `found` describes, in a node at this depth."""
        match field(found, "kind", str):
            case "tensor":
                return self._array(found)
            case "tree":
                return self._node(found, depth + 1)
            case "constant":
                return build_constant(found)
            case "unbatched":
                return UnbatchedTensor(self._array(found))
            case "jagged":
                return self._jagged(found)
            case "column":
                return _read_only(self._column(found))
            case "typed":
                categories = self.entry(found["categories"], depth + 1) if "categories" in found else None
                if not isinstance(categories, Column | None):
                    raise ValueError("some categories are no column")
                return _read_only(TypedColumn._from_parts(self._index(found["codes"]), found["type"], categories))
            case "rows":
                return _read_only(self._rows(found))
            case "ragged":
                return _read_only(self._ragged(found, depth))
            case kind:
                raise ValueError(f"an entry has the unknown kind {kind!r}")

    def _column(self, found: Any) -> Column:
        codes, encoding = self._index(found["codes"]), field(found, "encoding", str)
        text, offsets = self._array(found["text"], torch.uint8, 1), self._index(found["offsets"], 1)
        if encoding not in ("text", "json") or len(offsets) != codes.numel() + 1 or offsets[-1] != len(text):
            raise ValueError("the parts of a column do not belong together")
        return Column._of(codes, (JsonTable if encoding == "json" else TextTable)(text, offsets, self.source))

    def _rows(self, found: Any) -> Ragged:
        codes, values = self._index(found["codes"]), self._array(found["values"])
        offsets, jagged = self._index(found["offsets"], 1), field(found, "jagged", int)
        if not values.ndim or len(offsets) != codes.numel() + 1 or offsets[-1] != len(values) or jagged not in (0, 1):
            raise ValueError("the parts of some ragged rows do not belong together")
        leaf = Ragged._of(codes, RowTable(values, offsets, self.source))
        leaf._jagged, leaf._in_order = jagged, True
        return leaf

    def _jagged(self, found: Any) -> Tensor:
        values, offsets = self._array(found["values"]), self._index(found["offsets"], 1, shared=True)
        dim, longest = field(found, "dim", int), field(found, "longest", int)
        if not 1 <= dim <= values.ndim or not 0 <= longest <= offsets[-1] <= values.shape[dim - 1]:
            raise ValueError("the parts of a jagged tensor do not belong together")
        _check_offsets(offsets.numpy(), self.source)
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim, max_seqlen=longest)

    def _ragged(self, found: Any, depth: int) -> Ragged:
        packs, others = [], []
        for pack in field(found, "packs", list):
            starts, shapes = self._index(pack["starts"], 1), self._index(pack["shapes"], 2)
            if len(starts) != len(shapes):
                raise ValueError("the parts of some ragged rows do not belong together")
            packs.append(Pack(self._array(pack["values"], ndim=1), starts, shapes))
        for block in field(found, "blocks", list):
            lead = (field(block, "rows", int),)
            entry = None if block["entry"] is None else self.entry(block["entry"], depth)
            check_node({} if entry is None else {"rows": entry}, lead, None)
            others.append(Block(entry, lead))
        order = self._index(found["order"], 1) if "order" in found else None
        leaf = Ragged._of(self._index(found["codes"]), BlockTable(packs, others, order, self.source))
        leaf._inner, leaf._jagged = field(found, "inner", int), field(found, "jagged", int)
        if leaf._inner < 0 or leaf._jagged < 0 or (leaf._codes.numel() and not len(leaf._table)):
            raise ValueError("the parts of some ragged rows do not belong together")
        return leaf
