"""Moved."""

from tdfunc.storage.formats.named_arrays import open_hdf5  # noqa: F401
