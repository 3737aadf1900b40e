"""Splitting a tree by key, and putting it together again."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tdfunc.core.construct import require_tree
from tdfunc.core.join import check_trees, shared_names
from tdfunc.core.node import N, Node
from tdfunc.core.traverse import divide
from tdfunc.errors import KeyMismatchError, MismatchError, blame
from tdfunc.keys import Path
from tdfunc.leaves.column import unwrap
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


def partition(tree: T, predicate: Callable[[Path, Any], Any]) -> tuple[T, T]:
    """The leaves for which `predicate(path, leaf)` is true, and the others. `combine` is the inverse.

    >>> t = tdfunc.freeze({"head": {"w": 1.0}, "body": {"w": 2.0}})
    >>> trained, fixed = tdfunc.partition(t, lambda path, leaf: path[0] == "head")
    >>> list(trained.keys()), list(fixed.keys())
    (['head'], ['body'])
    """
    require_tree(tree, "partition")
    return divide(tree, lambda path, leaf: predicate(path, unwrap(leaf)))


def _merge(nodes: Sequence[N]) -> N:
    groups: dict[str, list[Any]] = {}
    for node in nodes:
        if node._batch != nodes[0]._batch:
            raise MismatchError(
                f"combine: the batch sizes {list(nodes[0]._batch)} and {list(node._batch)} differ. Expand one first."
            )
        for key, value in node._data.items():
            groups.setdefault(key, []).append(value)
    merged = nodes[0]._like({}, nodes[0]._batch, shared_names(nodes))
    if any([node._device != merged._device for node in nodes]):
        merged._device = None
    for key, entries in groups.items():
        try:
            merged._accept(key, entries[0])
            if all([isinstance(entry, Node) for entry in entries]):
                child = entries[0] if len(entries) == 1 and entries[0]._frozen else _merge(entries)
                merged._data[key] = child if child._frozen == merged._frozen else child._recast(merged._plain())
            elif len(entries) == 1:
                merged._data[key] = entries[0]
            else:
                raise KeyMismatchError("combine: several trees have this key. To let the last one win, use update.")
        except Exception as error:
            blame(error, key)
            raise
    return merged


def combine(*trees: T) -> T:
    """One tree with the leaves of all `trees`, which have one batch size and no leaf key in common."""
    check_trees(trees, "combine")
    return _merge(trees)
