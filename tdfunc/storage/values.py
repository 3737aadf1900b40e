"""Moved to `codec.values`."""

from tdfunc.storage.codec.values import dumps, from_json, to_json  # noqa: F401
