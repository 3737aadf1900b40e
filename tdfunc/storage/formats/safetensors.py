"""`.safetensors` files, alone or as the shards of a checkpoint.

We read and write them ourselves: the library cannot open a file that exceeds the memory, nor write one in pieces.
"""

import contextlib
import os
from typing import Any

from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import KeyMismatchError, StoreError, show
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.ragged import is_dense
from tdfunc.storage.arrays import Array, dtype_name, dtype_named, write_array
from tdfunc.storage.decode import Decoder, Request
from tdfunc.storage.descriptions import UnsupportedError, check_containers, dumps, field, read_json, reading, sizes
from tdfunc.storage.encode import Encoder
from tdfunc.storage.files import check_space
from tdfunc.storage.manifest import VERSION, check_version, load_json
from tdfunc.storage.mapped_tensor import OpenFile

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F4": "float4_e2m1fn_x2"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"{name}{bits}" for short, name in [("I", "int"), ("U", "uint")] for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}


def _names(tree: Node) -> list[str]:
    """The name in the file of each tensor."""
    names: dict[str, None] = {}
    for key, leaf in walk(tree):
        if isinstance(leaf, UnbatchedTensor):
            leaf = leaf.data
        elif isinstance(leaf, Constant):
            continue
        code = _CODES.get(dtype_name(leaf.dtype)) if is_dense(leaf) else None
        if code is None or (code == "F4" and not leaf.ndim):
            raise TypeError(f"at {show(key)}: safetensors cannot hold this leaf. Exclude it, or save to a folder.")
        if (name := ".".join(key)) in names or name == "__metadata__":
            raise KeyMismatchError(f"at {show(key)}: the name {name!r} is taken in the file. Rename the key.")
        names[name] = None
    return list(names)


def write_safetensors(tree: Node, draft: str) -> None:
    """Export the tensors under their dotted paths. The rest of the tree goes into the file's metadata."""
    names, encoder = _names(tree), Encoder()
    layout = dumps({"format": "tdfunc", "version": VERSION, "tensors": names, "tree": encoder.entry(tree)})
    check_containers(layout, MAX_HEADER_BYTES)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "tdfunc": layout.decode()}}
    arrays, end = dict(zip(names, [write.array for write in encoder.writes], strict=True)), 0
    widest_first = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)  # so that all are aligned
    for name in widest_first:
        code, shape = _CODES[dtype_name(arrays[name].dtype)], list(arrays[name].shape)
        shape[-1:] = [2 * shape[-1]] if code == "F4" else shape[-1:]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + arrays[name].nbytes]}
    text = dumps(header)
    if len(text := text + b" " * (-len(text) % 8)) > MAX_HEADER_BYTES:
        raise ValueError(f"the keys and constants need {len(text)} bytes, and safetensors allows {MAX_HEADER_BYTES}.")
    check_space(os.path.dirname(draft), len(text) + end)
    with open(draft, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in widest_first:
            write_array(file, arrays[name])


def _array(name: str, found: Any) -> Array:
    code, shape = field(found, "dtype", str), sizes(found, "shape")
    if code not in _DTYPES:
        raise UnsupportedError(f"{name!r} has the dtype {code}, which torch lacks")
    if code == "F4":  # the file counts four-bit floats, and torch pairs of them
        if not shape or shape[-1] % 2:
            raise UnsupportedError(f"{name!r} has an odd number of four-bit floats in each row, and torch holds pairs")
        shape = (*shape[:-1], shape[-1] // 2)
    return Array(dtype_named(_DTYPES[code]), shape)


def _read(path: str, follow: bool) -> tuple[dict[str, Tensor], Any]:
    """The tensors of a file, and its metadata."""
    with OpenFile(path, follow) as source, reading(path):
        if 8 + (size := int.from_bytes(source.file.read(8), "little")) > source.size:
            raise ValueError(f"it has {source.size} bytes, which is less than its header should have")
        header = read_json(source.file.read, size, path, MAX_HEADER_BYTES)
        metadata, tensors, position = header.pop("__metadata__", None) or {}, {}, 0
        for name, found in sorted(header.items(), key=lambda item: sizes(item[1], "data_offsets")):
            array = _array(name, found)
            if found["data_offsets"] != [position, position + array.nbytes]:
                raise ValueError(f"the bytes of {name!r} do not follow those before, or do not fit its shape")
            tensors[name] = source.tensor(8 + size + position, array.dtype, array.shape)
            position += array.nbytes
        if 8 + size + position != source.size:
            raise ValueError(f"it has {source.size} bytes and should have {8 + size + position}")
        return {name: tensors[name] for name in header}, metadata


def open_safetensors(path: str, request: Request) -> Node:
    """A flat tree with no batch dims, or the tree that `write_safetensors` was given."""
    tensors, metadata = _read(path, follow=True)
    with reading(path):
        if "tdfunc" in metadata:
            text = field(metadata, "tdfunc", str).encode()
            check_version(layout := read_json(lambda _: text, len(text), path, MAX_HEADER_BYTES), path)
            # Another tool may have kept our metadata while it renamed or resized the tensors.
            if sorted(names := field(layout, "tensors", list)) == sorted(tensors):
                decoder = Decoder(lambda stored: tensors[names[int(stored.file.removesuffix(".npy"))]], request.build)
                with contextlib.suppress(RuntimeError):  # they no longer fit the batch size
                    return decoder.tree(field(layout, "tree", dict))
        return request.build(tensors, (), None, None, True)


def _candidates(folder: str) -> list[str]:
    names = sorted(os.listdir(folder))
    return [name for name in names if name.endswith(INDEX_SUFFIX)] or [name for name in names if name.endswith(SUFFIX)]


def is_checkpoint(path: str) -> bool:
    """Whether `path` is an index of shards, or a folder with such an index or with `.safetensors` files."""
    return bool(_candidates(path)) if os.path.isdir(path) else path.endswith(INDEX_SUFFIX)


def open_checkpoint(path: str, request: Request) -> Node:
    """A flat tree of the tensors that an index lists. A folder without an index must hold just one file."""
    follow = True  # a user who names the index means whatever it leads to
    if os.path.isdir(path):
        if len(names := _candidates(path)) > 1:
            raise StoreError(
                f"{path} holds {', '.join(names[:10])}, and no one index of them all. Name the file to load."
            )
        path, follow = os.path.join(path, names[0]), request.follow
        if path.endswith(SUFFIX):
            OpenFile(path, follow).file.close()
            return open_safetensors(path, request)
    shards: dict[str, dict[str, Tensor]] = {}
    tensors = {}
    with reading(path):
        for key, name in field(load_json(path, follow)[0], "weight_map", dict).items():
            if type(name) is not str or os.path.basename(name) != name:
                raise ValueError(f"it names the shard {name!r}, which is outside its folder")
            if name not in shards:
                shards[name] = _read(os.path.join(os.path.dirname(path), name), request.follow)[0]
            if key not in shards[name]:
                raise ValueError(f"it places {key!r} in {name}, which lacks it")
            tensors[key] = shards[name][key]
    return request.build(tensors, (), None, None, True)
