"""The tables of columns and ragged rows whose values lie in files, and are read when they are asked for."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.leaves.base import Entry, LeafFn, kept_for_spawn
from tdfunc.leaves.blocks import Block
from tdfunc.leaves.coded import Coded, Table
from tdfunc.leaves.column import Column
from tdfunc.leaves.ragged import Ragged, restore_ragged
from tdfunc.leaves.segments import is_untracked
from tdfunc.storage.codec.values import from_json
from tdfunc.typing import Shape

READ_ONLY = "strings and ragged rows in a store change only when the whole tree is saved again"


class TextTable(Table):
    """Strings, or any values as JSON, in mapped UTF-8."""

    def __init__(self, text: Tensor, offsets: Tensor, is_json: bool) -> None:
        super().__init__((), (text.numpy(), offsets.numpy()))
        self.arguments = text, offsets, is_json

    def _read(self, ids: Sequence[int]) -> list[Any]:
        texts = super()._read(ids)
        return [from_json(json.loads(text)) for text in texts] if self.arguments[2] else texts


class Pack(NamedTuple):
    """Tensors of one dtype and rank, end to end in `values`. Each is a block, with `lead` dims of rows."""

    values: Tensor
    starts: Tensor
    shapes: Tensor
    lead: int = 1

    def block(self, i: int) -> Block:
        shape = tuple(self.shapes[i].tolist())
        return Block(self.values.narrow(0, int(self.starts[i]), math.prod(shape)).view(shape), shape[: self.lead])


class BlockTable(Table):
    """The blocks of each pack in turn, and then `others`."""

    def __init__(self, packs: Sequence[Pack], others: Sequence[Block]) -> None:
        super().__init__()
        self.arguments = packs, others
        self.fixed = sum([len(pack.starts) for pack in packs]) + len(others)

    def _read(self, ids: Sequence[int]) -> list[Any]:
        return [self._block(i) for i in ids]

    def _block(self, i: int) -> Block:
        packs, others = self.arguments
        for pack in packs:
            if i < len(pack.starts):
                return pack.block(i)
            i -= len(pack.starts)
        return others[i]


def _receive(cls: type[Coded], codes: Tensor, table: Any, arguments: Any, state: dict[str, Any]) -> Coded:
    leaf = cls._of(codes, table(*arguments))
    vars(leaf).update(state)
    return leaf


def _send_values(leaf: Ragged) -> Any:
    """Separate rows go as parts of a few buffers, since each buffer takes a file descriptor."""
    if leaf._flat_table() is not None:
        return leaf.__reduce__()
    compact, kinds = leaf._map(lambda x: x), defaultdict(list)
    blocks = compact._table.objects

    def each_tensor(fn: LeafFn) -> list[tuple[Any, Shape]]:
        def apply(x: Tensor) -> Tensor:
            return fn(x) if is_untracked(x) and x.layout == torch.strided else x

        return [(e._map(apply) if isinstance(e, Entry) else e if e is None else apply(e), lead) for e, lead in blocks]

    each_tensor(lambda x: kinds[x.dtype, x.device].append(x.flatten()) or x)  # type: ignore[func-returns-value]
    parts = {kind: iter(torch.cat(xs).split([len(x) for x in xs])) for kind, xs in kinds.items()}
    packed = each_tensor(lambda x: next(parts[x.dtype, x.device]).view(x.shape))
    return restore_ragged, kept_for_spawn((packed, compact._codes, leaf._inner, leaf._jagged))


def _send(leaf: Coded) -> Any:
    """A view of a stored leaf goes to another process by reference. A gathered batch takes its own values along."""
    table = leaf._table
    if leaf._read_only != READ_ONLY or not isinstance(table, (TextTable, BlockTable)):
        return _send_values(leaf) if isinstance(leaf, Ragged) and not leaf._read_only else leaf.__reduce__()
    state = {name: value for name, value in vars(leaf).items() if name not in ("_codes", "_table")}
    return _receive, (type(leaf), leaf._codes, type(table), table.arguments, state)


reduction.register(Column, _send)
reduction.register(Ragged, _send)
