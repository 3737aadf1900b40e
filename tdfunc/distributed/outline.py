"""Describing a tree place by place, so that ranks can compare theirs, and rebuilding it around new leaves."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from tdfunc.core.construct import require_tree
from tdfunc.core.node import N, Node
from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import batch_of, replace_leaves, walk
from tdfunc.errors import blame
from tdfunc.keys import Path
from tdfunc.transforms.structure import PyTree, as_tree, leaves_of
from tdfunc.tree.base import Tree


def open_pytree(value: PyTree, verb: str) -> tuple[Tree, Callable[[Tree], PyTree]]:
    """Any pytree that holds tensors as one tree, and the function that turns such a tree back."""
    if not leaves_of(value):
        require_tree(value, verb)
    return as_tree(value)


def outline(tree: Node, describe: Callable[[Any], str], skip: int = 0, prefix: Path = ()) -> dict[str, str]:
    """What `describe` says of each leaf, and each node's batch dims after the first `skip`, in sorted key order."""
    found = {}
    for path, entry in [(prefix, tree), *sorted(walk(tree, prefix, branches=True), key=itemgetter(0))]:
        try:
            if isinstance(entry, Tree):
                kind = "tree" if isinstance(entry, entry._plain()) else type(entry).__qualname__
                text = f"a {kind} with {'rows of ' if skip else ''}the batch size {list(batch_of(entry)[skip:])}"
                text += f" and the dim names {entry.names}" if any(entry.names) else ""
            else:
                text = describe(entry)
        except Exception as error:
            blame(error, *path)
            raise
        found[repr(path[0] if len(path) == 1 else path) if path else "the root"] = text
    return found


def refill(tree: N, leaves: Mapping[Path, Any]) -> N:
    """A tree like this one, packed if it is, with `leaves` in place of its own."""
    return packed_as(tree, replace_leaves(tree, leaves))
