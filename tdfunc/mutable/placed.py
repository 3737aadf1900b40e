"""Goes once stores.py has switched."""

from tdfunc.storage.mapped_trees import Place


def opened(tree, path, is_writable=True):
    return tree._opened(Place(path, (), is_writable))
