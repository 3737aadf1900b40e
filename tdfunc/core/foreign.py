"""The tables and columns of other libraries: pandas, Arrow, Hugging Face datasets, h5py and masked arrays.

None of them is imported here before a user hands over one of its objects.
"""

import sys
from typing import Any

import numpy as np
import torch

from tdfunc._extras import require
from tdfunc.core.tables import from_arrow, from_frame, from_series, from_table
from tdfunc.core.traverse import by_key
from tdfunc.keys import check_depth
from tdfunc.leaves.column import column, with_gaps
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.flat_rows import ragged
from tdfunc.typing import Shape

_LIBRARIES = frozenset({"pandas", "pyarrow", "datasets", "h5py", "polars"})


def _is(value: object, module: str, *classes: str) -> bool:
    """`isinstance`, for classes of a module that may not be loaded."""
    library = sys.modules.get(module)
    return any([isinstance(value, getattr(library, name, ())) for name in classes])


def is_foreign(value: object) -> bool:
    """Whether `value` is a table or a column that `read_foreign` takes."""
    if isinstance(value, np.ndarray):
        return _is(value, "numpy.ma", "MaskedArray")
    if not any([cls.__module__.partition(".")[0] in _LIBRARIES for cls in type(value).__mro__]):
        return False
    return (
        _is(value, "pandas", "DataFrame", "Series", "Index")
        or _is(value, "pandas.api.extensions", "ExtensionArray")
        or _is(value, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
        or _is(value, "datasets.arrow_dataset", "Dataset", "Column")
        or _is(value, "h5py", "Group", "Dataset")
        or _is(value, "polars", "DataFrame", "Series")
    )


def _dataset_table(dataset: Any, columns: list[str] | None = None) -> Any:
    """The rows and columns that a Hugging Face dataset shows. Its `data` ignores any shuffle or selection."""
    shown = dataset.format
    if shown["type"] == "custom":
        raise ValueError(
            "this dataset has a transform, which a tree would leave out. Apply it with dataset.map, or drop it with "
            "dataset.with_format(None)."
        )
    return dataset.with_format("arrow", columns or (None if shown["output_all_columns"] else shown["columns"]))[:]


def _dataset_column(shown: Any) -> Any:
    """A Hugging Face column as an Arrow one. Its source is a dataset, or a column of structs."""
    if _is(shown.source, "datasets.arrow_dataset", "Column"):
        structs = _dataset_column(shown.source)
        return structs.flatten()[structs.type.get_field_index(shown.column_name)]  # `field` would ignore the gaps
    return _dataset_table(shown.source, [shown.column_name]).column(shown.column_name)


def _from_masked(array: Any) -> Any:
    """What is masked becomes a gap."""
    if array.dtype.names:
        return {name: _from_masked(array[name]) for name in array.dtype.names}
    if array.dtype.kind not in "biufc":
        return column(array)
    values = np.array(array.data, array.dtype.newbyteorder("="), order="C")
    return with_gaps(torch.from_numpy(values), torch.from_numpy(np.ma.getmaskarray(array).copy()))


def _decoded(value: bytes) -> str | bytes:
    """Many writers declare UTF-8 as ASCII, so what the file declares is not asked."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def _hdf5_values(array: np.ndarray, dtype: np.dtype, h5py: Any) -> Any:
    if dtype.names:
        return {name: _hdf5_values(array[name].copy(), dtype[name].base, h5py) for name in dtype.names}
    if h5py.check_string_dtype(dtype):
        texts = np.array([_decoded(text) for text in array.ravel().tolist()], object).reshape(array.shape)
        return column(texts) if array.ndim else Constant(texts.item())
    if (element := h5py.check_vlen_dtype(dtype)) is not None and array.dtype == object:
        rows = ragged([row.astype(element, copy=False) for row in array.ravel()] or np.zeros((0, 0), element))
        return rows._with(rows._codes.view(array.shape))
    return array


def from_hdf5(item: Any, depth: int = 1) -> Any:
    """A group as a dict, and a dataset as an array or a leaf. They are read into memory, without their attributes."""
    h5py = require("h5py", "hdf5")
    check_depth(depth)  # groups may link to their own parents
    if isinstance(item, h5py.Dataset):
        if item.shape is None:
            return Constant(None)
        return _hdf5_values(np.asarray(item[()]), item.dtype.base, h5py)
    members = by_key({name: name for name in item}, item.__getitem__)  # a link may lead nowhere
    arrays = {name: member for name, member in members.items() if not isinstance(member, h5py.Datatype)}
    return by_key(arrays, lambda member: from_hdf5(member, depth + 1))


def read_foreign(value: Any) -> tuple[Any, Shape]:
    """A table as a dict, or a column as an array or a leaf, and the batch size that a table has of itself."""
    if isinstance(value, np.ndarray):
        return _from_masked(value), ()
    if _is(value, "h5py", "Group", "Dataset"):
        return from_hdf5(value), ()
    if _is(value, "pandas", "DataFrame"):
        return from_frame(value), (len(value),)
    if _is(value, "datasets.arrow_dataset", "Dataset"):
        value = _dataset_table(value)
    elif _is(value, "datasets.arrow_dataset", "Column"):
        value = _dataset_column(value)
    elif _is(value, "polars", "DataFrame", "Series"):
        value = value.to_arrow()
    elif not _is(value, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return from_series(require("pandas", "pandas").Series(value, copy=False)), (len(value),)
    return (from_table if _is(value, "pyarrow", "Table", "RecordBatch") else from_arrow)(value), (len(value),)
