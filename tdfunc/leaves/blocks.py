"""Moved."""

from tdfunc.leaves.ragged import FlatTable, shared_dtype  # noqa: F401
