"""NumPy's `.npz` archives, which are read into memory."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tdfunc.core.node import Node
from tdfunc.errors import StoreError
from tdfunc.storage.codec.checks import unreadable
from tdfunc.storage.formats.outline import Outliner, as_arrays, assemble, has_plain_strings
from tdfunc.storage.formats.request import Request

_OUTLINE = "__tdfunc__"


def _flattened(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, array in arrays.items():
        yield from _flattened(array, f"{prefix}{name}/") if isinstance(array, dict) else [(prefix + name, array)]


def write_npz(tree: Node, draft: str) -> None:
    """Export the leaves under their keys, joined by slashes."""
    outline, leaves = Outliner(has_plain_strings, as_paths=True).split(tree)
    arrays = as_arrays(leaves, lambda column: np.array(column._flat(), str).reshape(column.shape))
    with zipfile.ZipFile(draft, "w") as archive:  # `savez` would take the key "file" for its own argument
        for name, array in [*_flattened(arrays), (_OUTLINE, np.array(outline.encode()))]:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def open_npz(path: str, request: Request) -> Node:
    """The tree in an archive. It is flat and has no batch dims, unless tdfunc exported it."""
    try:
        with zipfile.ZipFile(path) as archive:  # NumPy's own reader gives the array "a" for the key "a.npy"
            arrays: dict[Any, Any] = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    is_array = name.endswith(".npy")
                    read = np.lib.format.read_array(member, request.allow_pickle) if is_array else member.read()
                arrays[name.removesuffix(".npy")] = read
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        if "allow_pickle" not in str(error):
            raise unreadable(path, str(error)) from error
        raise StoreError(
            f"{path} holds a pickle, and reading one can run any code. If you trust whoever wrote it, pass "
            "allow_pickle=True."
        ) from error
    if (outline := arrays.pop(_OUTLINE, None)) is not None:
        arrays, outline = {tuple(name.split("/")): array for name, array in arrays.items()}, outline.item()
    return assemble(path, arrays, outline, request.build)
