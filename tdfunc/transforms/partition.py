"""Splitting a tree by key, and putting it together again."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tdfunc.core.errors import KeyMismatchError, MismatchError, blame
from tdfunc.core.join import check_trees, shared_names
from tdfunc.core.keys import Path
from tdfunc.core.node import N, Node
from tdfunc.core.read import unwrap
from tdfunc.core.tree import Tree
from tdfunc.transforms.mapping import require_tree

T = TypeVar("T", bound=Tree)


def divide(node: N, chosen: Callable[[Path, Any], Any], prefix: Path = ()) -> tuple[N, N]:
    """The entries that are `chosen`, and the others. A child that loses all its keys goes; an empty one is in both."""
    sides: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    for key, value in node._data.items():
        if isinstance(value, Node):
            for side, part in zip(sides, divide(value, chosen, (*prefix, key)), strict=True):
                if len(part._data) or not len(value._data):
                    side[key] = part
        else:
            sides[0 if chosen((*prefix, key), value) else 1][key] = value
    return node._like(sides[0], node._batch, node._names), node._like(sides[1], node._batch, node._names)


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
