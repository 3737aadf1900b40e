"""A tree as ranks send and compare it: a JSON header, and one flat buffer for each dtype and kind of device."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.core.batch import as_device
from tdfunc.core.construct import require_tree
from tdfunc.core.node import N, Node, names_or_none
from tdfunc.core.packed import is_packable, is_packed, pack_node, packed_as
from tdfunc.core.traverse import batch_of, by_key, entries_of, replace_leaves, walk, with_entries
from tdfunc.errors import blame
from tdfunc.keys import Path
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry
from tdfunc.leaves.ragged import Ragged, is_jagged, jagged_dim, restore_ragged
from tdfunc.storage.descriptions import dumps, from_json, to_json
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import PyTree, as_tree, leaves_of

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Parcel(NamedTuple):
    """`header` has the entry, and the sizes of the pieces in each buffer. A buffer's name is `"dtype device"`."""

    header: dict[str, Any]
    buffers: dict[str, Tensor]


def layout(header: dict[str, Any]) -> Iterator[tuple[str, str, int]]:
    """The name, kind of device and length in bytes of each buffer, in the order in which they travel."""
    for name, sizes in header["sizes"].items():
        dtype, device = name.split()
        yield name, device, sum(sizes) * DTYPES[dtype].itemsize


def as_tensor(data: bytes) -> Tensor:
    """Bytes, of which there are some, as a tensor."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    """The inverse of `as_tensor`."""
    return tensor.numpy(force=True).tobytes()


def cut(flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Copies of the pieces of a buffer. A view would keep the whole buffer alive, and take it along into a pickle."""
    return torch.split_with_sizes_copy(flat, sizes)  # type: ignore[func-returns-value,return-value]


def check_dense(leaf: Any) -> None:
    """Refuse a tensor that is not simply its elements."""
    if not is_packable(leaf) or leaf.is_meta:
        raise TypeError(
            "only dense tensors that hold their own data can go to another rank. Use to_local() or full_tensor() on a "
            "DTensor, to_dense() on a sparse tensor and dequantize() on a quantized one, or exclude this key."
        )


def _class_name(cls: type) -> list[Any]:
    module = cls.__module__.replace("__mp_main__", "__main__")  # one script, as spawned workers name it
    return [module, cls.__qualname__, list(getattr(cls, "_fields", ()))]


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


class _Encoder:
    def __init__(self) -> None:
        self.pieces: dict[str, list[Tensor]] = {}
        self.offsets: dict[int, Any] = {}

    def entry(self, entry: Any) -> Any:
        if isinstance(entry, Tree):
            return self.node(entry)
        if isinstance(entry, Constant):
            return ["constant", self.values([entry.data])]
        if isinstance(entry, TypedColumn):
            codes, kind, categories = entry._parts()
            return ["typed", self.tensor(codes), kind, None if categories is None else self.entry(categories)]
        if isinstance(entry, Column):
            return ["column", self.values(entry._flat()), entry.shape]
        if isinstance(entry, Ragged):
            return self.ragged(*entry._parts())
        if is_jagged(entry):
            rows, dim = entry.unbind(), jagged_dim(entry)
            values = torch.cat([entry.values().narrow(dim - 1, 0, 0), *rows], dim - 1)
            # torch combines jagged tensors only if they have the very same offsets, so those stay shared.
            source = entry.offsets() if entry.lengths() is None else entry.lengths()
            if id(source) not in self.offsets:
                offsets = torch.tensor([0] + [row.shape[dim - 1] for row in rows], device=entry.device).cumsum(0)
                self.offsets[id(source)] = source, self.tensor(offsets)
            return ["jagged", self.tensor(values), self.offsets[id(source)][1], dim]
        return self.tensor(entry)

    def node(self, node: Tree) -> Any:
        entries = by_key(entries_of(node), self.entry)
        cls = type(with_entries(node, {}))  # a view of some rows travels as a plain tree
        names, device = names_or_none(node.names), node.device and node.device.type
        return ["tree", _class_name(cls), node._frozen, is_packed(node), batch_of(node), names, device, entries]

    def ragged(self, blocks: Any, codes: Tensor, inner: int, jagged: int, flat: Any) -> Any:
        blocks = [[None if rows is None else self.entry(rows), lead] for rows, lead in blocks]
        flat = flat and [self.tensor(flat[0]), self.tensor(flat[1]), flat[2]]
        return ["ragged", blocks, self.tensor(codes), inner, jagged, flat]

    def values(self, values: Sequence[Any]) -> Any:
        return self.tensor(as_tensor(dumps([to_json(value) for value in values])))

    def tensor(self, x: Tensor) -> Any:
        check_dense(x)
        flat = (x.resolve_neg().view(torch.uint8) if x.itemsize == 1 else x).reshape(-1)  # torch cannot copy uint4
        name = f"{flat.dtype} {x.device.type}"
        self.pieces.setdefault(name, []).append(flat)
        return ["tensor", name, len(self.pieces[name]) - 1, str(x.dtype), x.shape]


@torch.no_grad()
def encode(entry: Any, carrier: Callable[[str], torch.device]) -> Parcel:
    """Copy an entry into buffers of bytes. `carrier` says where to put those of each kind of device."""
    encoder = _Encoder()
    header = {"entry": encoder.entry(entry), "sizes": {k: [len(x) for x in xs] for k, xs in encoder.pieces.items()}}
    buffers = {}
    for name, kind, _ in layout(header):
        device = carrier(kind)
        buffers[name] = torch.cat([x.to(device) for x in encoder.pieces[name]]).view(torch.uint8)
    return Parcel(header, buffers)


def fingerprint(leaf: Entry | Tensor) -> str:
    """A digest of all that a leaf is."""
    header, buffers = encode(leaf, lambda _: torch.device("cpu"))
    digest = hashlib.sha256(dumps(header))
    for buffer in buffers.values():
        digest.update(buffer.numpy().data)
    return digest.hexdigest()[:16]


class _Decoder:
    def __init__(self, parcel: Parcel, preferred: Sequence[type]) -> None:
        self.preferred = preferred
        self.pieces: dict[str, list[Tensor]] = {}
        self.classes: dict[str, Any] = {}
        self.offsets: dict[str, Tensor] = {}
        for name, device, length in layout(parcel.header):
            dtype = DTYPES[name.split()[0]]
            flat = parcel.buffers[name].view(dtype) if length else torch.empty(0, dtype=dtype)
            self.pieces[name] = cut(flat.to(device), parcel.header["sizes"][name])

    def entry(self, encoded: Any) -> Any:
        match encoded:
            case ["tensor", name, slot, dtype, shape]:
                return self.pieces[name][slot].view(DTYPES[dtype]).view(shape)
            case ["tree", *parts]:
                return self.node(*parts)
            case ["constant", values]:
                return Constant(self.values(values)[0])
            case ["typed", codes, kind, categories]:
                return TypedColumn._from_parts(self.entry(codes), kind, categories and self.entry(categories))
            case ["column", values, shape]:
                return Column._from_flat(self.values(values), tuple(shape))
            case ["ragged", blocks, codes, inner, jagged, flat]:
                blocks = [(rows and self.entry(rows), tuple(lead)) for rows, lead in blocks]
                flat = flat and (self.entry(flat[0]), self.entry(flat[1]), flat[2])
                return restore_ragged(blocks, self.entry(codes), inner, jagged, flat)
            case ["jagged", values, offsets, dim]:
                cuts = self.offsets.setdefault(repr(offsets), self.entry(offsets))
                longest = max(cuts.diff().tolist(), default=0)
                return torch.nested.nested_tensor_from_jagged(self.entry(values), cuts, None, dim, max_seqlen=longest)
        raise ValueError("the message is not a tree. Run one version of tdfunc on all ranks.")

    def values(self, encoded: Any) -> list[Any]:
        return [from_json(value) for value in json.loads(as_bytes(self.entry(encoded)))]

    def node(self, name: Any, frozen: bool, packed: bool, batch: Any, names: Any, device: Any, entries: Any) -> Node:
        decoded = by_key(entries, self.entry)
        node = self.find(name)._make(decoded, tuple(batch), names and tuple(names), as_device(device))
        if node._frozen != frozen:
            node._frozen = frozen
        return pack_node(node) if packed else node

    def find(self, name: list[Any]) -> Any:
        if repr(name) not in self.classes:
            found = [cls for cls in _subclasses(Tree) if _class_name(cls) == name]
            found = [cls for cls in found if cls in self.preferred] or found
            if len(found) != 1:
                raise TypeError(
                    f"this process has {len(found)} classes named {name[0]}.{name[1]} with the fields {name[2]}. "
                    "Define or import it exactly once on every rank, or send tdfunc.freeze(record)."
                )
            self.classes[repr(name)] = found[0]
        return self.classes[repr(name)]


def decode(parcel: Parcel, preferred: Sequence[type] = ()) -> Any:
    """The inverse of `encode`. Of several tensorclasses with one name, it takes the one in `preferred`."""
    return _Decoder(parcel, preferred).entry(parcel.header["entry"])


# Describing a tree place by place, so that ranks can compare theirs, and rebuilding it around new leaves.


def open_pytree(value: PyTree, verb: str) -> tuple[Tree, Callable[[Tree], PyTree]]:
    """Any pytree that holds tensors as one tree, and the function that turns such a tree back."""
    if not leaves_of(value):
        require_tree(value, verb)
    return as_tree(value)


def outline(tree: Node, describe: Callable[[Any], str], skip: int = 0, prefix: Path = ()) -> dict[str, str]:
    """What `describe` says of each leaf, and each node's batch dims after the first `skip`, in sorted key order."""
    found = {}
    for path, entry in [(prefix, tree), *sorted(walk(tree, prefix, branches=True), key=itemgetter(0))]:
        try:
            if isinstance(entry, Tree):
                kind = "tree" if isinstance(entry, entry._plain()) else type(entry).__qualname__
                text = f"a {kind} with {'rows of ' if skip else ''}the batch size {list(batch_of(entry)[skip:])}"
                text += f" and the dim names {entry.names}" if any(entry.names) else ""
            else:
                text = describe(entry)
        except Exception as error:
            blame(error, *path)
            raise
        found[repr(path[0] if len(path) == 1 else path) if path else "the root"] = text
    return found


def refill(tree: N, leaves: Mapping[Path, Any]) -> N:
    """A tree like this one, packed if it is, with `leaves` in place of its own."""
    return packed_as(tree, replace_leaves(tree, leaves))
