"""`.safetensors` files. We map them ourselves, since the library's loader cannot open one that exceeds the memory."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import KeyMismatchError, show
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import is_dense
from tdfunc.storage.codec.arrays import Array, dtype_named, new_file, replacing
from tdfunc.storage.codec.checks import Build, field, read_json, reading, sizes
from tdfunc.storage.codec.decode import Decoder
from tdfunc.storage.codec.encode import Encoder
from tdfunc.storage.codec.values import dumps
from tdfunc.storage.mapping.tensor import map_part
from tdfunc.storage.store import VERSION, check_version
from tdfunc.typing import Shape

_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}{bits}": f"{name}{bits}" for short, name in [("I", "int"), ("U", "uint")] for bits in (8, 16, 32, 64)},
}


def write_safetensors(tree: Node, path: str) -> None:
    """Export the tensors under their dotted paths. The rest of the tree goes into the file's metadata."""
    library, tensors, storages = require("safetensors.torch", "safetensors"), {}, set()
    for key, leaf in walk(tree):
        if not isinstance(leaf, Constant) and not (is_dense(leaf) and leaf.dtype in map(dtype_named, _DTYPES.values())):
            raise TypeError(f"at {show(key)}: safetensors cannot hold this leaf. Exclude it, or save to a folder.")
    description = Encoder(tree).description
    for key, leaf in walk(tree):
        if is_dense(leaf):
            if (name := ".".join(key)) in tensors or name == "__metadata__":
                raise KeyMismatchError(f"at {show(key)}: the name {name!r} is taken in the file. Rename the key.")
            tensor = leaf.detach().cpu().resolve_conj().resolve_neg().contiguous()
            tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
            storages.add(tensor.untyped_storage().data_ptr())  # the library refuses tensors that overlap
    layout = dumps({"format": "tdfunc", "version": VERSION, "tensors": list(tensors), "tree": description})
    with replacing(path) as draft:
        with new_file(draft, path):
            mode = os.stat(draft).st_mode
        library.save_file(tensors, draft, {"format": "pt", "tdfunc": layout.decode()})
        with contextlib.suppress(OSError):
            os.chmod(draft, mode)  # the library puts a private file in its place
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())


def _tensors(path: str, header: dict[str, Any], start: int, end: int) -> dict[str, Tensor]:
    tensors = {}
    position = 0
    for name, found in sorted(header.items(), key=lambda item: sizes(item[1], "data_offsets")):
        if field(found, "dtype", str) not in _DTYPES:
            raise ValueError(f"{name!r} has the dtype {found['dtype']}, which tdfunc does not read")
        array = Array(dtype_named(_DTYPES[found["dtype"]]), sizes(found, "shape"))
        if found["data_offsets"] != [position, position + array.nbytes]:
            raise ValueError(f"the bytes of {name!r} do not follow those before, or do not fit its shape")
        tensors[name] = map_part(path, start + position, array.dtype, array.shape)
        position += array.nbytes
    if start + position != end:
        raise ValueError(f"it has {end} bytes and should have {start + position}")
    return {name: tensors[name] for name in header}


def open_safetensors(path: str, build: Build) -> Node:
    """A flat tree with no batch dims, or the tree that `write_safetensors` was given."""
    with open(path, "rb") as file, reading(path):
        size = int.from_bytes(file.read(8), "little")
        header = read_json(file.read, size, path)
        metadata = header.pop("__metadata__", None) or {}
        tensors = _tensors(path, header, 8 + size, os.fstat(file.fileno()).st_size)
        if "tdfunc" not in metadata:
            return build(tensors, (), None, None, True)
        text = field(metadata, "tdfunc", str).encode()
        check_version(layout := read_json(lambda _: text, len(text), path), path)
        if sorted(names := field(layout, "tensors", list)) != sorted(tensors):  # another tool kept our metadata
            return build(tensors, (), None, None, True)

        def fetch(number: int, dtype: torch.dtype, shape: Shape) -> Tensor:
            return tensors[names[number]]

        return Decoder(fetch, build).node(field(layout, "tree", dict))
