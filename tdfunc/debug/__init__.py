"""Looking inside a transformed or compiled program. One that uses none of this pays nothing for it."""

from tdfunc._public import publish as _publish
from tdfunc.debug.callbacks import callback, check, print
from tdfunc.debug.inspection import eager, explain, traces
from tdfunc.debug.nan_search import nans

__all__ = ["callback", "check", "eager", "explain", "nans", "print", "traces"]

_publish(globals(), __all__)
