"""From a description, which may be damaged, to a tree of mapped leaves."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.keys import MAX_DEPTH
from tdfunc.leaves.blocks import Block
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged
from tdfunc.storage.codec.arrays import dtype_named
from tdfunc.storage.codec.checks import Build, Record, check_node, field, sizes
from tdfunc.storage.codec.tables import READ_ONLY, BlockTable, Pack, TextTable
from tdfunc.storage.codec.values import from_json
from tdfunc.typing import Shape

#: Maps the array with this number, dtype and shape.
Fetch = Callable[[int, torch.dtype, Shape], Tensor]

_FILE = re.compile(r"(0|[1-9][0-9]{0,8})\.npy")


class Decoder:
    """The inverse of `Encoder`. It reads a few bytes of each file at most."""

    def __init__(self, fetch: Fetch, build: Build) -> None:
        self.fetch, self.build = fetch, build
        self._mapped: dict[int, tuple[Any, Tensor, bool]] = {}

    def node(self, found: Any, depth: int = 1) -> Node:
        """The tree that `found` describes."""
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        batch, record = sizes(found, "batch_size"), None
        if "class" in found:
            record = Record(field(found["class"], "name", str), field(found["class"], "fields", list))
        data = {key: self._entry(entry, depth) for key, entry in field(found, "entries", dict).items()}
        if record and not data.keys() <= set(record.fields or ()):
            raise ValueError(f"a {record.name} has a key that is not among its fields")
        return self.build(data, batch, check_node(data, batch, found["names"]), record, depth == 1)

    def _array(
        self, found: Any, dtype: torch.dtype | None = None, ndim: int | None = None, shared: bool = False
    ) -> Tensor:
        name, own, shape = field(found, "file", str), dtype_named(field(found, "dtype", str)), sizes(found, "shape")
        if not _FILE.fullmatch(name):
            raise ValueError(f"it names the file {name!r}, which is outside its own numbered files")
        number = int(name.removesuffix(".npy"))
        if number not in self._mapped:
            self._mapped[number] = found, self.fetch(number, own, shape), shared
        elif not (shared and self._mapped[number][2]):
            raise ValueError(f"it names {name} twice, and only the offsets of jagged tensors share a file")
        if dtype not in (None, own) or ndim not in (None, len(shape)) or self._mapped[number][0] != found:
            raise ValueError(f"{name} has the wrong dtype or shape for its place")
        return self._mapped[number][1]

    def _entry(self, found: Any, depth: int) -> Any:
        match field(found, "kind", str):
            case "tensor":
                return self._array(found)
            case "tree":
                return self.node(found, depth + 1)
            case "constant":
                return Constant(from_json(found["value"]))
            case "jagged":
                return self._jagged(found)
            case "column" | "ragged" as kind:
                leaf = self._column(found) if kind == "column" else self._ragged(found, depth)
                leaf._read_only = READ_ONLY
                return leaf
            case kind:
                raise ValueError(f"an entry has the unknown kind {kind!r}")

    def _column(self, found: Any) -> Column:
        codes, encoding = self._array(found["codes"], torch.int64), field(found, "encoding", str)
        text, offsets = self._array(found["text"], torch.uint8, 1), self._array(found["offsets"], torch.int64, 1)
        if encoding not in ("text", "json") or len(offsets) != codes.numel() + 1 or offsets[-1] != len(text):
            raise ValueError("the parts of a column do not belong together")
        return Column._of(codes, TextTable(text, offsets, encoding == "json"))

    def _jagged(self, found: Any) -> Tensor:
        values, offsets = self._array(found["values"]), self._array(found["offsets"], torch.int64, 1, shared=True)
        dim, longest = field(found, "dim", int), field(found, "longest", int)
        if not 1 <= dim <= values.ndim or not 0 <= longest <= offsets[-1] <= values.shape[dim - 1]:
            raise ValueError("the parts of a jagged tensor do not belong together")
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim, max_seqlen=longest)

    def _ragged(self, found: Any, depth: int) -> Ragged:
        packs, others = [], []
        for pack in field(found, "packs", list):
            starts, shapes = self._array(pack["starts"], torch.int64, 1), self._array(pack["shapes"], torch.int64, 2)
            if len(starts) != len(shapes):
                raise ValueError("the parts of some ragged rows do not belong together")
            packs.append(Pack(self._array(pack["values"], ndim=1), starts, shapes))
        for block in field(found, "blocks", list):
            lead = (field(block, "rows", int),)
            entry = None if block["entry"] is None else self._entry(block["entry"], depth)
            check_node({} if entry is None else {"rows": entry}, lead, None)
            others.append(Block(entry, lead))
        leaf = Ragged._of(self._array(found["codes"], torch.int64), BlockTable(packs, others))
        leaf._inner, leaf._jagged = field(found, "inner", int), field(found, "jagged", int)
        if leaf._inner < 0 or leaf._jagged < 0 or (leaf._codes.numel() and not len(leaf._table)):
            raise ValueError("the parts of some ragged rows do not belong together")
        return leaf
