"""tensordict's spellings of reading and writing pandas frames, Parquet files and HDF5 files."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import torch

from tdfunc.core.traverse import batch_of, entries_of
from tdfunc.mutable.constructors import Constructors, Sizing
from tdfunc.storage import formats
from tdfunc.storage.codec.descriptions import build_frozen
from tdfunc.storage.files import absolute
from tdfunc.storage.formats.arrow import open_parquet
from tdfunc.storage.formats.hdf5 import open_hdf5
from tdfunc.storage.formats.request import Request
from tdfunc.tree.base import as_plain
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.typing import FilePath


class Tables(Constructors):
    """Values are converted as `tdfunc.freeze` converts them, so strings, categories and times become columns."""

    @classmethod
    def _from_table(cls, tree: Any, separator: str | None, dtype: torch.dtype | None, options: Sizing) -> Self:
        tree = tree if separator is None else tree.unflatten_keys(separator)
        tree = tree if dtype is None else tree._map(lambda x: x.to(dtype))
        if options.get("batch_size") is None and not options.get("auto_batch_size"):
            options = options | {"batch_size": batch_of(tree), "names": options.get("names") or tree.names}
        return cls.from_dict(dict(entries_of(tree)), **options)

    @classmethod
    def from_pandas(
        cls,
        dataframe: object,
        *,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Sizing],
    ) -> Self:
        """Build a tree with an entry for each column of a frame. It needs the extra `pandas`.

        Args:
            dataframe: The frame.
            separator: Split the columns' names at this, into nested keys.
            dtype: Convert the tensors to this.
            options: Those of `from_dict`.

        Returns:
            The tree, by default with the number of rows as its batch size.
        """
        return cls._from_table(freeze(dataframe), separator, dtype, options)

    @classmethod
    def from_parquet(
        cls,
        path: FilePath,
        *,
        columns: Sequence[str] | None = None,
        filters: object = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Sizing],
    ) -> Self:
        """Read a Parquet file into memory. It needs the extra `arrow`.

        Args:
            path: The file.
            columns: Read only these columns.
            filters: Read only the rows that pass these, as in `pyarrow.parquet.read_table`.
            separator: Split the columns' names at this, into nested keys.
            dtype: Convert the tensors to this.
            options: Those of `from_dict`.

        Returns:
            The tree, by default with the number of rows as its batch size.
        """
        tree: Any = open_parquet(absolute(path), Request(build_frozen), columns=columns, filters=filters)
        return cls._from_table(tree if columns is None else tree.select(*columns), separator, dtype, options)

    def to_parquet(self, path: FilePath, *, separator: str | None = None, **options: object) -> None:
        """Write a Parquet file, all or nothing, as `tdfunc.export` does. It needs the extra `arrow`.

        Args:
            path: The file, with any suffix.
            separator: Give each leaf a column, named by its keys joined with this. By default a child is a struct.
            options: Those of `pyarrow.parquet.write_table`, such as `compression`.

        Returns:
            Nothing.
        """
        tree = self if separator is None else as_plain(self, FrozenTensorDict, False).flatten_keys(separator)
        formats.write_file(tree, path, formats.PARQUET, **options)

    @classmethod
    def from_h5(cls, filename: FilePath, *, mode: str = "r", **options: Unpack[Sizing]) -> Self:
        """Read an HDF5 file into memory. It needs the extra `hdf5`.

        Args:
            filename: The file.
            mode: Only `"r"` is accepted, since writes into the tree do not reach the file.
            options: Those of `from_dict`.

        Returns:
            The tree, by default with the batch size that tdfunc exported it with, or else the longest that fits.
        """
        if mode != "r":
            raise ValueError(f"from_h5 reads the file into memory, so it cannot take mode={mode!r}. Write with to_h5.")
        tree = open_hdf5(absolute(filename), Request(build_frozen))
        if not batch_of(tree) and options.get("batch_size") is None:
            options["auto_batch_size"] = True
        return cls._from_table(tree, None, None, options)

    def to_h5(self, filename: FilePath, **options: object) -> FrozenTensorDict:
        """Write an HDF5 file, all or nothing, as `tdfunc.export` does. It needs the extra `hdf5`.

        Args:
            filename: The file, with any suffix.
            options: Those of h5py's `create_dataset`, such as `compression`.

        Returns:
            This tree, frozen, since writes would not reach the file.
        """
        formats.write_file(self, filename, formats.HDF5, **options)
        return as_plain(self, FrozenTensorDict, False)
