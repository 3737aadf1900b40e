"""Moved to `mapping.regions`."""

from tdfunc.storage.mapping.regions import check_current, region_of  # noqa: F401
