"""HDF5 files, which are read into memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tdfunc._extras import require
from tdfunc.core.foreign.from_hdf5 import from_hdf5
from tdfunc.core.node import Node
from tdfunc.storage.codec.checks import unreadable
from tdfunc.storage.formats.outline import Outliner, as_arrays, assemble, has_plain_strings
from tdfunc.storage.formats.request import Request

_OUTLINE = "tdfunc"


def _write_group(group: Any, arrays: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        if isinstance(array, dict):
            _write_group(group.create_group(name, track_order=True), array, options)
        else:  # a scalar takes no filters
            group.create_dataset(name, data=array, **(options if array.ndim else {}))


def write_hdf5(tree: Node, draft: str, **options: Any) -> None:
    """Export children as groups, and leaves as datasets that are made with these options."""
    h5py = require("h5py", "hdf5")
    outline, leaves = Outliner(has_plain_strings, as_paths=True).split(tree)
    arrays = as_arrays(leaves, lambda column: np.array(column._flat(), h5py.string_dtype()).reshape(column.shape))
    with open(draft, "r+b") as raw, h5py.File(raw, "w", track_order=True) as file:
        file.attrs[_OUTLINE] = outline
        _write_group(file, arrays, options)


def open_hdf5(path: str, request: Request) -> Node:
    """The tree in an HDF5 file. It has no batch dims unless tdfunc exported it."""
    h5py = require("h5py", "hdf5")
    if not h5py.is_hdf5(path):
        raise unreadable(path, "it does not start as an HDF5 file does")
    try:
        with h5py.File(path, "r") as file:
            entries, outline = from_hdf5(file), file.attrs.get(_OUTLINE)
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        if getattr(error, "errno", None):
            raise
        raise unreadable(path, str(error)) from error
    return assemble(path, entries, outline, request.build)
