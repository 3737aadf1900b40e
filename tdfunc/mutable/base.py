"""Goes once nn/ imports from facade."""

from tdfunc.mutable.facade import Mutable as Mutable
