"""Moved."""

from tdfunc.storage.codec.decode import Request  # noqa: F401
