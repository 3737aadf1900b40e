"""HDF5 files and NumPy's `.npz` archives: arrays under paths of names. Both are read into memory."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tdfunc._extras import require
from tdfunc.core.foreign import from_hdf5
from tdfunc.core.node import Node
from tdfunc.core.tables import portable
from tdfunc.core.traverse import by_key
from tdfunc.errors import StoreError
from tdfunc.leaves.column import Column, TypedColumn
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.flat_rows import flat_rows
from tdfunc.leaves.ragged import Ragged
from tdfunc.storage.decode import Request
from tdfunc.storage.descriptions import unreadable
from tdfunc.storage.formats.outline import Outliner, assemble

#: The attribute and the member that hold the outline of an export.
_HDF5_OUTLINE, _NPZ_OUTLINE = "tdfunc", "__tdfunc__"


def _has_plain_strings(column: Column) -> bool:
    """Whether a column has only strings that survive as C strings in UTF-8."""
    values = column._flat()
    return set(map(type, values)) <= {str} and not re.search(r"[\x00\ud800-\udfff]", "".join(values))


def _as_arrays(leaf: Any, strings: Callable[[Column], np.ndarray]) -> Any:
    """The leaves from `Outliner.split` as nested dicts of NumPy arrays.

    Ragged rows are `values` and `offsets`, and a column with a type is `values`. Both may have a mask, `gaps`.
    """
    if isinstance(leaf, dict):
        parts = {key: part for key, part in leaf.items() if not isinstance(part, Constant)}
        return by_key(parts, lambda part: _as_arrays(part, strings))
    if isinstance(leaf, Ragged):
        flat, _, gaps = flat_rows(leaf)
        arrays = {"values": portable(flat.values), "offsets": flat.bounds.numpy()}
        return arrays if gaps is None else arrays | {"gaps": gaps.numpy()}
    if isinstance(leaf, TypedColumn):
        return {"values": leaf.to_tensor(gap=0).numpy(), "gaps": leaf.isna().numpy()}
    return strings(leaf) if isinstance(leaf, Column) else portable(leaf)


def _write_group(group: Any, arrays: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        if isinstance(array, dict):
            _write_group(group.create_group(name, track_order=True), array, options)
        else:  # a scalar takes no filters
            group.create_dataset(name, data=array, **(options if array.ndim else {}))


def write_hdf5(tree: Node, draft: str, **options: Any) -> None:
    """Export children as groups, and leaves as datasets that are made with these options."""
    h5py = require("h5py", "hdf5")
    outline, leaves = Outliner(_has_plain_strings, as_paths=True).split(tree)
    arrays = _as_arrays(leaves, lambda column: np.array(column._flat(), h5py.string_dtype()).reshape(column.shape))
    with open(draft, "r+b") as raw, h5py.File(raw, "w", track_order=True) as file:
        file.attrs[_HDF5_OUTLINE] = outline
        _write_group(file, arrays, options)


def open_hdf5(path: str, request: Request) -> Node:
    """The tree in an HDF5 file. It has no batch dims unless tdfunc exported it."""
    h5py = require("h5py", "hdf5")
    if not h5py.is_hdf5(path):
        raise unreadable(path, "it does not start as an HDF5 file does")
    try:
        with h5py.File(path, "r") as file:
            entries, outline = from_hdf5(file), file.attrs.get(_HDF5_OUTLINE)
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        if getattr(error, "errno", None):
            raise
        raise unreadable(path, str(error)) from error
    return assemble(path, entries, outline, request.build)


def _flattened(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, array in arrays.items():
        yield from _flattened(array, f"{prefix}{name}/") if isinstance(array, dict) else [(prefix + name, array)]


def write_npz(tree: Node, draft: str) -> None:
    """Export the leaves under their keys, joined by slashes."""
    outline, leaves = Outliner(_has_plain_strings, as_paths=True).split(tree)
    arrays = _as_arrays(leaves, lambda column: np.array(column._flat(), str).reshape(column.shape))
    with zipfile.ZipFile(draft, "w") as archive:  # `savez` would take the key "file" for its own argument
        for name, array in [*_flattened(arrays), (_NPZ_OUTLINE, np.array(outline.encode()))]:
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
    if (outline := arrays.pop(_NPZ_OUTLINE, None)) is not None:
        arrays, outline = {tuple(name.split("/")): array for name, array in arrays.items()}, outline.item()
    return assemble(path, arrays, outline, request.build)
