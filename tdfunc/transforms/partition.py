"""Splitting a tree by key, and putting it together again."""

from collections.abc import Callable
from typing import Any, TypeVar

from tdfunc.core.construct import require_tree
from tdfunc.core.join import check_trees
from tdfunc.core.merge import merge_disjoint
from tdfunc.core.traverse import divide
from tdfunc.keys import Path
from tdfunc.leaves.column import unwrap
from tdfunc.tree.base import Tree

T = TypeVar("T", bound=Tree)


def partition(tree: T, predicate: Callable[[Path, Any], object]) -> tuple[T, T]:
    """The leaves for which `predicate(path, leaf)` is true, and the others. `combine` is the inverse.

    >>> t = tdfunc.freeze({"head": {"w": 1.0}, "body": {"w": 2.0}})
    >>> trained, fixed = tdfunc.partition(t, lambda path, leaf: path[0] == "head")
    >>> list(trained.keys()), list(fixed.keys())
    (['head'], ['body'])

    Args:
        tree: What to split.
        predicate: Takes a tuple of strings and the leaf there.

    Returns:
        Two trees of the same type and batch size, which share the leaves.
    """
    require_tree(tree, "partition")
    return divide(tree, lambda path, leaf: predicate(path, unwrap(leaf)))


def combine(*trees: T) -> T:
    """Merge trees that have no leaf in common, such as the two that `partition` gives.

    >>> tdfunc.combine(tdfunc.freeze({"net": {"w": 1}}), tdfunc.freeze({"net": {"b": 2}})).to_dict()
    {'net': {'w': tensor(1), 'b': tensor(2)}}

    Args:
        trees: Trees of one batch size.

    Returns:
        A tree of the first one's type, with the leaves of all.
    """
    check_trees(trees, "combine")
    return merge_disjoint(trees)
