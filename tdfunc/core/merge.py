"""Merging trees that have no leaf in common."""

from collections.abc import Sequence
from typing import Any

from tdfunc.core.join import shared_names
from tdfunc.core.node import N, Node
from tdfunc.errors import KeyMismatchError, MismatchError, blame


def merge_disjoint(nodes: Sequence[N]) -> N:
    """One tree with the leaves of all `nodes`, which have one batch size."""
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
                child = entries[0] if len(entries) == 1 and entries[0]._frozen else merge_disjoint(entries)
                merged._data[key] = child if child._frozen == merged._frozen else child._recast(merged._plain())
            elif len(entries) == 1:
                merged._data[key] = entries[0]
            else:
                raise KeyMismatchError("combine: several trees have this key. To let the last one win, use update.")
        except Exception as error:
            blame(error, key)
            raise
    return merged
