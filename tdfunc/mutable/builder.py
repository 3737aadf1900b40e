"""Goes once stores.py has switched."""

from tdfunc.storage.mapped_trees import Builder as Builder
from tdfunc.storage.mapped_trees import classes_in as classes_in
