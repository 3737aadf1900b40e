"""HDF5 groups and datasets as the entries of a tree. They are read into memory, without their attributes."""

from typing import Any

import numpy as np

from tdfunc._extras import require
from tdfunc.errors import blame
from tdfunc.keys import check_depth
from tdfunc.leaves.column import column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.flat_rows import ragged


def _decoded(value: bytes) -> str | bytes:
    """Many writers declare UTF-8 as ASCII, so what the file declares is not asked."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def _values(array: np.ndarray, dtype: np.dtype, h5py: Any) -> Any:
    if dtype.names:
        return {name: _values(array[name].copy(), dtype[name].base, h5py) for name in dtype.names}
    if h5py.check_string_dtype(dtype):
        texts = np.array([_decoded(text) for text in array.ravel().tolist()], object).reshape(array.shape)
        return column(texts) if array.ndim else Constant(texts.item())
    if (element := h5py.check_vlen_dtype(dtype)) is not None and array.dtype == object:
        rows = ragged([row.astype(element, copy=False) for row in array.ravel()] or np.zeros((0, 0), element))
        return rows._with(rows._codes.view(array.shape))
    return array


def from_hdf5(item: Any, depth: int = 1) -> Any:
    """A group as a dict, and a dataset as an array or a leaf."""
    h5py = require("h5py", "hdf5")
    check_depth(depth)  # groups may link to their own parents
    if isinstance(item, h5py.Dataset):
        if item.shape is None:
            return Constant(None)
        return _values(np.asarray(item[()]), item.dtype.base, h5py)
    entries = {}
    for name in item:
        try:
            if not isinstance(member := item[name], h5py.Datatype):
                entries[name] = from_hdf5(member, depth + 1)
        except Exception as error:
            blame(error, name)
            raise
    return entries
