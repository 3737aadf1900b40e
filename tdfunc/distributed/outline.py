"""Describing a tree place by place, so that ranks can compare theirs, and rebuilding it around new leaves."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from tdfunc.core.node import N, Node
from tdfunc.core.packed import Packed, pack_node
from tdfunc.core.traverse import walk
from tdfunc.errors import blame
from tdfunc.keys import Path


def outline(tree: Node, describe: Callable[[Any], str], skip: int = 0, prefix: Path = ()) -> dict[str, str]:
    """What `describe` says of each leaf, and each node's batch dims after the first `skip`, in sorted key order."""
    found = {}
    for path, entry in [(prefix, tree), *sorted(walk(tree, prefix, branches=True), key=itemgetter(0))]:
        try:
            if isinstance(entry, Node):
                kind = "tree" if isinstance(entry, entry._plain()) else type(entry).__qualname__
                text = f"a {kind} with {'rows of ' if skip else ''}the batch size {list(entry._batch[skip:])}"
                text += f" and the dim names {list(entry._names)}" if entry._names else ""
            else:
                text = describe(entry)
        except Exception as error:
            blame(error, *path)
            raise
        found[repr(path[0] if len(path) == 1 else path) if path else "the root"] = text
    return found


def refill(tree: N, leaves: Mapping[Path, Any], prefix: Path = ()) -> N:
    """A tree like this one, packed if it is, with `leaves` in place of its own."""
    data = {
        key: refill(value, leaves, (*prefix, key)) if isinstance(value, Node) else leaves[(*prefix, key)]
        for key, value in tree._data.items()
    }
    node = tree._like(data, tree._batch, tree._names)
    return pack_node(node) if type(tree._data) is Packed else node
