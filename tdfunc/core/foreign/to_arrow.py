"""Moved."""

from tdfunc.core.foreign.arrow_tables import to_arrow  # noqa: F401
from tdfunc.core.foreign.pandas_frames import to_pandas  # noqa: F401
