"""The tables of columns and ragged rows whose values lie in files, and are read when they are asked for."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tdfunc.leaves.blocks import ROW_BITS, Block, FlatTable
from tdfunc.leaves.coded import Table
from tdfunc.storage.codec.values import from_json

READ_ONLY = "strings and ragged rows in a store change only with tdfunc.update_store or tdfunc.save"


class StoredTable(Table):
    """A table that another process can rebuild from its `arguments`, whose tensors are mapped."""

    arguments: tuple[Any, ...]


class TextTable(StoredTable):
    """Strings in mapped UTF-8."""

    def __init__(self, text: Tensor, offsets: Tensor) -> None:
        super().__init__((), (text.numpy(), offsets.numpy()))
        self.arguments = text, offsets


class JsonTable(TextTable):
    """Any values, as JSON in mapped UTF-8."""

    def _read(self, ids: Sequence[int]) -> list[Any]:
        return [from_json(json.loads(text)) for text in super()._read(ids)]


class RowTable(FlatTable, StoredTable):
    """Mapped rows that differ in their first dim only."""

    def __init__(self, values: Tensor, offsets: Tensor) -> None:
        super().__init__(values, offsets)
        self.arguments = values, offsets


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

    def __init__(self, packs: Sequence[Pack], others: Sequence[Block], order: Tensor | None = None) -> None:
        super().__init__()
        self.arguments = packs, others, order
        self.fixed = sum([len(pack.starts) for pack in packs]) + len(others) if order is None else len(order)

    def _read(self, ids: Sequence[int]) -> list[Any]:
        return [self._block(i) for i in ids]

    def _block(self, i: int) -> Block:
        packs, others, order = self.arguments
        if order is not None:
            source, i = divmod(int(order[i]), 1 << ROW_BITS)
            return packs[source - 1].block(i) if source else others[i]
        for pack in packs:
            if i < len(pack.starts):
                return pack.block(i)
            i -= len(pack.starts)
        return others[i]
