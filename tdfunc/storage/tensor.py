"""Moved to `mapping.tensor`."""

from tdfunc.storage.mapping.tensor import MemoryMappedTensor  # noqa: F401
