"""Moved."""

from tdfunc.storage.codec.decode import READ_ONLY, StoredTable  # noqa: F401
