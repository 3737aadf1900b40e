"""Moved."""

from tdfunc.storage.formats.tensordict_stores import NotWritableError  # noqa: F401
