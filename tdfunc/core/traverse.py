"""Reading trees and building them from their leaves, for code that does not touch a node's fields.

The builders check nothing, so they are for leaves that are known to fit.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from tdfunc.core.node import N, Node
from tdfunc.errors import blame
from tdfunc.keys import Path
from tdfunc.leaves.column import Column, to_nested_lists
from tdfunc.leaves.entry import Entry, is_passed_over, unwrap
from tdfunc.leaves.ragged import Ragged
from tdfunc.typing import Shape

T = TypeVar("T")


def batch_of(node: Node) -> Shape:
    """A node's batch size as a plain tuple, which is quicker to get than `batch_size`."""
    return node._batch


def entries_of(node: Node) -> Mapping[str, Any]:
    """A node's own entries as it holds them, with constants still wrapped. Do not write into the result."""
    return node._data


def sorted_keys(node: Node) -> list[str]:
    """A node's keys in the order in which pytrees list them: alphabetical, or by position in a sequence."""
    return node._sorted_keys()


def with_entries(node: N, entries: dict[str, Any]) -> N:
    """A node with the type, batch size, names and device of this one, and other entries."""
    return node._like(entries, node._batch, node._names)


def by_key(entries: Mapping[str, Any], convert: Callable[[Any], T]) -> dict[str, T]:
    """`convert` of each entry. An error gains the entry's key."""
    converted = {}
    for key, entry in entries.items():
        try:
            converted[key] = convert(entry)
        except Exception as error:
            blame(error, key)
            raise
    return converted


def walk(node: Node, prefix: Path = (), branches: bool = False) -> list[tuple[Path, Any]]:
    """Every leaf with its path, in insertion order. With `branches`, each child too, before its own entries."""
    found = []
    for key, value in node._data.items():
        nested = isinstance(value, Node)
        if branches or not nested:
            found.append(((*prefix, key), value))
        if nested:
            found += walk(value, (*prefix, key), branches)
    return found


def numeric_leaves(node: Node) -> dict[Path, Any]:
    """The leaves that hold numbers to compute with, by path: all but constants and columns."""
    found = {}
    for path, leaf in walk(node):
        try:
            if not is_passed_over(leaf):
                found[path] = leaf
        except TypeError as error:
            blame(error, *path)
            raise
    return found


def is_hollow(entry: object) -> bool:
    """Whether an entry is a child with no leaf at any depth."""
    return isinstance(entry, Node) and not walk(entry)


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


def from_paths(kind: type[N], tensors: Mapping[Path, Tensor], batch: tuple[int, ...] = ()) -> N:
    """A tree of tensors that are known to fit `batch`."""
    root = kind._make({}, batch)
    for path, x in tensors.items():
        node = root
        for key in path[:-1]:
            if key not in node._data:
                node._data[key] = kind._make({}, batch)
            node = node._data[key]
        node._data[path[-1]] = x
    return root


def replace_leaves(node: N, leaves: Mapping[Path, Any], prefix: Path = ()) -> N:
    """A tree with the nesting of `node`, and `leaves[path]` in the place of each leaf. It is not packed."""
    entries = {
        key: replace_leaves(entry, leaves, (*prefix, key)) if isinstance(entry, Node) else leaves[(*prefix, key)]
        for key, entry in node._data.items()
    }
    return with_entries(node, entries)


def to_python(entry: Any, convert: Callable[[Tensor], Any] | None = None) -> Any:
    """An entry as nested dicts, tuples and lists. A constant gives its value, and a column a list.

    Tensors stay as they are, unless they go through `convert`. Ragged rows then become lists of its results.
    """
    if isinstance(entry, Node):
        return entry._container({key: to_python(value, convert) for key, value in entry._data.items()})
    if convert is not None and isinstance(entry, Ragged):
        return to_nested_lists([to_python(row, convert) for row in entry._rows()], tuple(entry.batch_size))
    if convert is not None and isinstance(entry, Tensor):
        return [convert(row) for row in entry.unbind()] if entry.is_nested else convert(entry)
    return entry.tolist() if isinstance(entry, Column) else unwrap(entry)


def tensors_in(entry: Any) -> list[Tensor]:
    """Every tensor in an entry. Ragged rows give theirs in groups, and a packed tree gives its leaves."""
    return entry._tensors() if isinstance(entry, Entry) else [entry]
