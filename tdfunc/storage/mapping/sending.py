"""How `multiprocessing` pickles columns and ragged rows."""

from collections import defaultdict
from multiprocessing import reduction
from typing import Any

import torch
from torch import Tensor

from tdfunc.leaves.base import Entry, LeafFn, kept_for_spawn
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column
from tdfunc.leaves.ragged import Ragged, restore_ragged
from tdfunc.leaves.segments import is_untracked
from tdfunc.storage.codec.tables import READ_ONLY, StoredTable
from tdfunc.storage.mapping.regions import region_of
from tdfunc.typing import Shape


def _receive(cls: type[Coded], codes: Tensor, table: Any, arguments: Any, state: dict[str, Any]) -> Coded:
    leaf = cls._of(codes, table(*arguments))
    vars(leaf).update(state)
    return leaf


def _is_private(x: Tensor) -> bool:
    """Whether a tensor is one whose memory no other process shares, so that a copy serves as well."""
    return is_untracked(x) and x.layout == torch.strided and x.is_cpu and not x.is_shared() and not region_of(x)


def _send_blocks(leaf: Ragged) -> Any:
    """Separate rows go as parts of a few buffers, since each buffer takes a file descriptor."""
    compact = leaf._map(lambda x: x)
    kinds: dict[torch.dtype, list[Tensor]] = defaultdict(list)

    def each_tensor(fn: LeafFn) -> list[tuple[Any, Shape]]:
        def apply(x: Tensor) -> Tensor:
            return fn(x) if _is_private(x) else x

        return [
            (entry._map(apply) if isinstance(entry, Entry) else entry if entry is None else apply(entry), lead)
            for entry, lead in compact._table.objects
        ]

    def note(x: Tensor) -> Tensor:
        kinds[x.dtype].append(x.flatten())
        return x

    each_tensor(note)
    parts = {dtype: iter(torch.cat(xs).split([len(x) for x in xs])) for dtype, xs in kinds.items()}
    blocks = each_tensor(lambda x: next(parts[x.dtype]).view(x.shape))
    return restore_ragged, kept_for_spawn((blocks, compact._codes, leaf._inner, leaf._jagged))


def _send(leaf: Coded) -> Any:
    """A view of a stored leaf goes by reference. A gathered batch takes its own values along."""
    table = leaf._table
    if leaf._read_only == READ_ONLY and isinstance(table, StoredTable):
        state = {name: value for name, value in vars(leaf).items() if name not in ("_codes", "_table")}
        return _receive, (type(leaf), leaf._codes, type(table), table.arguments, state)
    return _send_blocks(leaf) if isinstance(leaf, Ragged) and leaf._flat_table() is None else leaf.__reduce__()


reduction.register(Column, _send)
reduction.register(Ragged, _send)
