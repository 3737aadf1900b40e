"""Moved to `codec.arrays`."""

from tdfunc.storage.codec.arrays import as_numpy  # noqa: F401
