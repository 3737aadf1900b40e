"""From a tree to its description and its arrays. Whatever cannot be stored is refused here, before any write.

Each kind of leaf is encoded once, for both saving and appending: given the description `old` of rows that are stored
already, a method continues their arrays rather than start new ones.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.batch import lead_shape
from tdfunc.core.node import Node
from tdfunc.core.traverse import by_key, entries_of
from tdfunc.keys import check_depth
from tdfunc.leaves.coded import Coded, encoded_strings, join_bytes
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.flat_rows import end_to_end, flat_kind
from tdfunc.leaves.ragged import ROW_BITS, Ragged, is_dense, is_jagged, jagged_to_ragged
from tdfunc.storage import arrays
from tdfunc.storage.arrays import Array, Stored, array_of, cut, dtype_name, npy_header, pieces_of, roomy_start, selected
from tdfunc.storage.decode import JsonTable
from tdfunc.storage.descriptions import Description, describe_constant, describe_node, dumps, to_json
from tdfunc.typing import Shape

_ROWS_AT_ONCE = 16384


class Segments:
    """The rows of a leaf, or some `rows` of it, to be laid end to end. Their items share a dtype and a shape.

    They are read a piece at a time, so that a leaf that is larger than memory can be stored.
    """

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


class Write(NamedTuple):
    """An `array` that goes at the end of the file of `stored`. It starts that file if it `is_new`."""

    array: Array
    stored: Stored
    is_new: bool


def _length(old: Description | None, part: str) -> int | None:
    return None if old is None else old[part]["shape"][0]


def _count(old: Description | None) -> int:
    return 0 if old is None else math.prod(old["codes"]["shape"])


def _cut_by(jagged: Any) -> Tensor:
    return jagged.offsets() if jagged.lengths() is None else jagged.lengths()


class Encoder:
    """Describes entries, and collects the `writes` that store them.

    Args:
        blank: Store zeros in place of the tensors' values.
        files: The number of the first new file.
    """

    #: Whether an empty ragged row keeps a dtype that differs from that of the other rows.
    exact = True

    def __init__(self, blank: bool = False, files: int = 0) -> None:
        self.blank, self.files = blank, files
        self.writes: list[Write] = []
        #: The offsets of the jagged tensors so far: the tensor, the file that it continued, and its description.
        self._offsets: list[tuple[Tensor, str | None, Description]] = []

    def _array(self, array: Array, old: Description | None = None, part: str = "") -> Description:
        """Describe an array, which continues `old`, or its `part` of that name."""
        if old is not None:
            old = old[part] if part else old
            found = old | {"shape": [old["shape"][0] + array.shape[0], *old["shape"][1:]]}
        else:
            found = {"file": f"{self.files}.npy", "dtype": dtype_name(array.dtype), "shape": list(array.shape)}
            self.files += 1
            start = roomy_start(array.dtype, array.shape)
            if start != len(npy_header(array.dtype, array.shape and (0, *array.shape[1:]))):
                found["start"] = start
        self.writes.append(Write(array, Stored.described(found), old is None))
        return found

    def _integers(self, values: Any, old: Description | None, part: str) -> Description:
        return self._array(array_of(torch.tensor(values, dtype=torch.int64, device="cpu")), old, part)

    def entry(self, entry: Any, rows: Tensor | None = None, depth: int = 1) -> Description:
        """Describe a tree or a leaf, or just these `rows` of its first dim."""
        if isinstance(entry, Node):
            return self._node(entry, rows, depth)
        if isinstance(entry, UnbatchedTensor):
            return {"kind": "unbatched", **self._array(array_of(entry.data))}
        if isinstance(entry, Constant):
            return describe_constant(entry)
        if is_dense(entry):
            return {"kind": "tensor", **self._array(array_of(entry, self.blank, rows))}
        if self.blank:
            raise TypeError(
                "columns and ragged rows cannot be written in place in a store, so no room can be made for them. "
                "Exclude this key, encode or pad it as a tensor, or append rows with tdfunc.writer."
            )
        if isinstance(entry, TypedColumn):
            return self._typed(entry, rows)
        if isinstance(entry, Column):
            return self._column(TextSegments(entry, rows))
        leaf = jagged_to_ragged(entry, lead_shape(entry) or ())
        if (kind := flat_kind(leaf, self.exact)) is not None:
            segments = RaggedSegments(leaf, rows, *kind)
            return self._jagged(segments, entry) if is_jagged(entry) else self._rows(segments)
        if is_jagged(entry):
            return self._turned_jagged(leaf, rows, entry)
        return self._blocks(leaf if rows is None else leaf._with(leaf._codes[rows]), depth)

    def _node(self, node: Node, rows: Tensor | None, depth: int) -> Description:
        check_depth(depth)
        found = describe_node(node)
        found["batch_size"] = list(selected(found["batch_size"], rows))
        return found | {"entries": by_key(entries_of(node), lambda entry: self.entry(entry, rows, depth + 1))}

    def _column(self, texts: TextSegments, old: Description | None = None) -> Description:
        return {
            "kind": "column",
            "encoding": "json" if texts.is_json else "text",
            "codes": self._array(texts.numbers(_count(old)), old, "codes"),
            "offsets": self._array(texts.offsets(_length(old, "text")), old, "offsets"),
            "text": self._array(texts.values()[0], old, "text"),
        }

    def _typed(self, column: TypedColumn, rows: Tensor | None = None) -> Description:
        _, kind, categories = column._parts()
        found = {"kind": "typed", "type": kind, "codes": self._array(array_of(column._readable(), rows=rows))}
        return found if categories is None else found | {"categories": self.entry(categories)}

    def _values(self, values: Array, old: Description | None) -> Description:
        """Rows that are all empty so far have settled neither a dtype nor further dims."""
        if old is not None and not values.shape[0]:
            return old["values"]
        return self._array(values, old if _length(old, "values") else None, "values")

    def _rows(self, segments: RaggedSegments, old: Description | None = None) -> Description:
        return {
            "kind": "rows",
            "jagged": segments.leaf._jagged if old is None else old["jagged"],
            "codes": self._array(segments.numbers(_count(old), ROW_BITS), old, "codes"),
            "offsets": self._array(segments.offsets(_length(old, "values")), old, "offsets"),
            "values": self._values(segments.values()[0], old),
        }

    def _jagged_offsets(self, offsets: Array, identity: Tensor, old: Description | None) -> Description:
        """torch combines jagged tensors only if they have the very same offsets, so those keep sharing one file."""
        file = old and old["offsets"]["file"]
        for known, continued, found in self._offsets:
            if continued == file and (known is identity or (old is not None and torch.equal(known, identity))):
                return found
            if continued == file and old is not None:
                raise ValueError("this jagged tensor is stored with the offsets of another, and their lengths differ.")
        self._offsets.append((identity, file or None, self._array(offsets, old, "offsets")))
        return self._offsets[-1][2]

    def _jagged(self, segments: RaggedSegments, tensor: Any, old: Description | None = None) -> Description:
        identity = _cut_by(tensor) if old is None else segments.leaf.lengths()
        values, longest = segments.values()
        return {
            "kind": "jagged",
            "dim": 1,
            "longest": max(longest, old["longest"] if old else 0),
            "offsets": self._jagged_offsets(segments.offsets(_length(old, "values")), identity, old),
            "values": self._values(values, old),
        }

    def _turned_jagged(self, leaf: Ragged, rows: Tensor | None, tensor: Any) -> Description:
        """A jagged tensor whose rows differ in a later dim than their first, and so do not lie end to end."""
        flat = (leaf if rows is None else leaf._with(leaf._codes[rows]))._end_to_end()
        assert flat is not None
        return {
            "kind": "jagged",
            "dim": leaf._jagged,
            "longest": max(flat.bounds.diff().tolist(), default=0),
            "offsets": self._jagged_offsets(array_of(flat.bounds), _cut_by(tensor), None),
            "values": self._array(array_of(flat.values)),
        }

    def _blocks(self, leaf: Ragged, depth: int, old: Description | None = None) -> Description:
        """Any other ragged rows, as blocks of rows that are alike."""
        packs, blocks = list(old["packs"] if old else ()), list(old["blocks"] if old else ())
        tensors: dict[tuple[str, int], list[tuple[Tensor, Tensor]]] = {}
        groups, order, absent = [], [], []
        for positions in leaf._groups():
            entry = leaf._group(positions)
            if entry is None:
                absent.append(positions)
            elif is_dense(entry):
                tensors.setdefault((dtype_name(array_of(entry).dtype), entry.ndim), []).append((positions, entry))
            else:
                groups.append(positions)
                order.append(len(blocks))
                blocks.append({"rows": len(positions), "entry": self.entry(entry, None, depth)})
        if absent:
            groups.append(torch.cat(absent))
            order.append(next((i for i, block in enumerate(blocks) if block["entry"] is None), len(blocks)))
            most = max([len(groups[-1])] + [block["rows"] for block in blocks[order[-1] : order[-1] + 1]])
            blocks[order[-1] : order[-1] + 1] = [{"rows": most, "entry": None}]
        kinds = [(pack["values"]["dtype"], pack["shapes"]["shape"][1]) for pack in packs]
        for kind, members in tensors.items():
            at = kinds.index(kind) if kind in kinds else len(packs)
            before = packs[at] if kind in kinds else None
            first = (at + 1 << ROW_BITS) + (_length(before, "starts") or 0)
            groups += [positions for positions, _ in members]
            order += range(first, first + len(members))
            packs[at : at + 1] = [self._pack([entry for _, entry in members], before)]
        codes = leaf._regrouped(groups, [None] * len(groups))._codes + ((_length(old, "order") or 0) << ROW_BITS)
        return {
            "kind": "ragged",
            "inner": min(leaf._inner, old["inner"]) if old else leaf._inner,
            "jagged": old["jagged"] if old else leaf._jagged,
            "codes": self._array(array_of(codes), old, "codes"),
            "order": self._integers(order, old, "order"),
            "packs": packs,
            "blocks": blocks,
        }

    def _pack(self, blocks: Sequence[Tensor], old: Description | None) -> Description:
        first = _length(old, "values") or 0
        *starts, end = itertools.accumulate([block.numel() for block in blocks], initial=first)
        return {
            "values": self._array(Array(blocks[0].dtype, (end - first,), pieces_of(blocks)), old, "values"),
            "starts": self._integers(starts, old, "starts"),
            "shapes": self._integers([block.shape for block in blocks], old, "shapes"),
        }
