"""Goes once stores.py has switched."""

from tdfunc.mutable.facade import Mutable

Memmap = Mutable
