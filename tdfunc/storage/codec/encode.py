"""From a tree to its description and its arrays. Whatever cannot be stored is refused here, before any write."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.errors import blame
from tdfunc.keys import check_depth
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged, is_dense, is_jagged, jagged_dim
from tdfunc.storage.codec.arrays import Array, array_of, cut, dtype_name, pieces_of
from tdfunc.storage.codec.checks import MAX_FILES, check_node
from tdfunc.storage.codec.values import dumps, to_json

_ROWS_AT_ONCE = 4096

Description = dict[str, Any]


def _values(column: Column) -> Iterator[list[Any]]:
    for codes in cut(column._readable(), _ROWS_AT_ONCE):
        yield column._table.get(codes.flatten().tolist())


def _texts(column: Column, is_json: bool) -> Iterator[list[bytes]]:
    for values in _values(column):
        yield [dumps(to_json(value)) if is_json else value.encode("utf-8", "surrogatepass") for value in values]


def _offsets(column: Column, is_json: bool) -> Iterator[np.ndarray]:
    ends = np.zeros(1, np.int64)
    yield ends
    for texts in _texts(column, is_json):
        yield (ends := ends[-1] + np.cumsum([len(text) for text in texts], dtype=np.int64))


def _counting(count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, count), dtype=np.int64)


class Encoder:
    """The `description` of a tree, in which the file `i.npy` stands for `arrays[i]`. If `blank`, tensors are zeros."""

    def __init__(self, tree: Node, blank: bool = False) -> None:
        self.blank = blank
        self.arrays: list[Array] = []
        self._offsets: dict[int, tuple[Tensor, Description]] = {}
        self.description = self._node(tree, 1)

    def _add(self, array: Array) -> Description:
        if len(self.arrays) == MAX_FILES:
            raise ValueError(f"a store holds at most {MAX_FILES} arrays. Stack leaves that are alike, or split it.")
        self.arrays.append(array)
        return {"file": f"{len(self.arrays) - 1}.npy", "dtype": dtype_name(array.dtype), "shape": list(array.shape)}

    def _integers(self, values: Any) -> Description:
        return self._add(array_of(torch.tensor(values, dtype=torch.int64, device="cpu")))

    def _node(self, node: Node, depth: int) -> Description:
        check_depth(depth)
        names = check_node(entries_of(node), batch_of(node), node.names)  # type: ignore[attr-defined]
        found: Description = {"kind": "tree", "batch_size": list(batch_of(node)), "names": names and [*names]}
        if not isinstance(node, node._plain()):
            found["class"] = {"name": type(node).__name__, "fields": list(node._fields)}  # type: ignore[attr-defined]
        found["entries"] = {}
        for key, entry in entries_of(node).items():
            try:
                found["entries"][key] = self._entry(entry, depth)
            except Exception as error:
                blame(error, key)
                raise
        return found

    def _entry(self, entry: Any, depth: int) -> Description:
        if isinstance(entry, Node):
            return self._node(entry, depth + 1)
        if isinstance(entry, Constant):
            return {"kind": "constant", "value": to_json(entry.data)}
        if is_dense(entry):
            return {"kind": "tensor", **self._add(array_of(entry, self.blank))}
        if self.blank:
            raise TypeError(
                "columns and ragged rows cannot be written in place in a store, so no room can be made for them. "
                "Exclude this key, or encode or pad it as a tensor."
            )
        if isinstance(entry, Column):
            return self._column(entry)
        return self._jagged(entry) if is_jagged(entry) else self._ragged(entry, depth)

    def _column(self, column: Column) -> Description:
        """It is read a few rows at a time, once for each use, so that a column larger than memory can be saved."""
        is_json = not all(type(value) is str for values in _values(column) for value in values)
        size, count = sum(sum(map(len, texts)) for texts in _texts(column, is_json)), column.shape.numel()
        return {
            "kind": "column",
            "encoding": "json" if is_json else "text",
            "codes": self._add(Array(torch.int64, tuple(column.shape), _counting(count))),
            "offsets": self._add(Array(torch.int64, (count + 1,), _offsets(column, is_json))),
            "text": self._add(Array(torch.uint8, (size,), map(b"".join, _texts(column, is_json)))),
        }

    def _jagged(self, tensor: Any) -> Description:
        dim, values, offsets, lengths = jagged_dim(tensor), tensor.values(), tensor.offsets(), tensor.lengths()
        if lengths is not None:  # what lies between the rows is not the tree's
            values, offsets = torch.cat(tensor.unbind(), dim - 1), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        if id(offsets) not in self._offsets:  # torch combines jagged tensors only if they have the very same offsets
            self._offsets[id(offsets)] = offsets, self._add(array_of(offsets.long()))
        return {
            "kind": "jagged",
            "dim": dim,
            "longest": int(offsets.diff().max()) if len(offsets) > 1 else 0,
            "offsets": self._offsets[id(offsets)][1],
            "values": self._add(array_of(values)),
        }

    def _ragged(self, leaf: Ragged, depth: int) -> Description:
        packs: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        others, absent = [], []
        for positions in leaf._groups():
            entry = leaf._group(positions)
            if entry is None:
                absent.append(positions)
            elif is_dense(entry):
                packs.setdefault((array_of(entry).dtype, entry.ndim), []).append((positions, entry))
            else:
                others.append((positions, entry))
        if absent:
            others.append((torch.cat(absent), None))
        groups = [positions for positions, _ in itertools.chain(*packs.values(), others)]
        return {
            "kind": "ragged",
            "inner": leaf._inner,
            "jagged": leaf._jagged,
            "codes": self._add(array_of(leaf._regrouped(groups, [None] * len(groups))._codes)),
            "packs": [self._pack([entry for _, entry in pack]) for pack in packs.values()],
            "blocks": [
                {"rows": len(positions), "entry": None if entry is None else self._entry(entry, depth)}
                for positions, entry in others
            ],
        }

    def _pack(self, blocks: list[Tensor]) -> Description:
        *starts, total = itertools.accumulate([block.numel() for block in blocks], initial=0)
        return {
            "values": self._add(Array(blocks[0].dtype, (total,), pieces_of(blocks))),
            "starts": self._integers(starts),
            "shapes": self._integers([block.shape for block in blocks]),
        }
