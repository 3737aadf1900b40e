"""Edits to the keys of a tree, either persistent or in place. An edit that fails changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

from tdfunc.core.batch import relabel_
from tdfunc.core.construct import admit, admit_sequence
from tdfunc.core.contents import fields_of, holds_tensors
from tdfunc.core.crossing import crossed
from tdfunc.core.foreign import is_foreign
from tdfunc.core.node import N, Node, sequence_kind
from tdfunc.core.traverse import walk
from tdfunc.errors import blame, missing, show
from tdfunc.keys import Matching, Path, as_path, check_depth
from tdfunc.leaves.entry import unwrap


def find(node: Node, path: Path) -> Any:
    """The entry at `path`, or `None`."""
    entry: Any = node
    for key in path:
        if not isinstance(entry, Node):
            return None
        entry = entry._data.get(key)
    return entry


def lookup(node: Node, path: Path) -> Any:
    """The entry at `path`, which must exist."""
    entry: Any = node
    for i, key in enumerate(path):
        if not isinstance(entry, Node):
            raise KeyError(f"key {show(path)} not found, since {show(path[:i])} is a leaf and not a tree")
        if key not in entry._data:
            raise missing(path, list(entry._data))
        entry = entry._data[key]
    return entry


def refuse_misspelled(node: Node, path: Path) -> None:
    """Raise if `path`, which is missing and about to be passed over, is meant for entries that exist."""
    for start in range(len(path) - 1):
        if find(node, flat := (*path[:start], ".".join(path[start:]))) is not None:
            raise KeyError(f"key {show(path)} not found, but {show(flat)} is. Use that, or call unflatten_keys().")
    dotted = ".".join(path)
    if any(["." in key or "*" in key for key in path]):
        for other, _ in walk(node, branches=True):
            if Matching([dotted])(other):
                raise KeyError(
                    f"key {show(path)} not found, but {show(other)} is. Use that, or tdfunc.matching({dotted!r})."
                )


class Edit(Generic[N]):
    """A series of changes, used as a context manager. The result is `tree`.

    A persistent edit copies each node on a changed path once and shares the rest. An edit in place keeps what it needs
    to undo itself if a later change raises.
    """

    def __init__(self, tree: N, in_place: bool = False) -> None:
        self.in_place = in_place
        self.tree = tree if in_place else tree._like(tree._data.copy(), tree._batch, tree._names)
        self._copied: set[Path] = set()
        self._labels: list[tuple[Node, Any, Any]] = []
        self._undo: list[tuple[dict[str, Any], str, Any]] = []

    def __enter__(self) -> "Edit[N]":
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is not None:
            for child, names, device in reversed(self._labels):
                if not child._frozen and (child._names, child._device) != (names, device):
                    relabel_(child, names or (None,) * len(child._batch), device)
            for data, key, old in reversed(self._undo):
                if old is None:
                    del data[key]
                else:
                    data[key] = old

    def _store(self, node: Node, key: str, entry: Any) -> None:
        if self.in_place:
            node._check_unlocked()
            self._undo.append((node._data, key, node._data.get(key)))
        node._data[key] = entry

    def _open(self, path: Path) -> list[Node]:
        """The nodes from the root to the parent of `path`, made where they are missing, and ready to change."""
        check_depth(len(path))
        nodes: list[Node] = [self.tree]
        for i, key in enumerate(path[:-1], 1):
            node = nodes[-1]
            child = node._data.get(key)
            if child is None:
                child = admit(node, node._accept(key, {}), i)
                self._store(node, key, child)
            elif not isinstance(child, Node):
                raise KeyError(f"cannot set {show(path)}, since {show(path[:i])} is a leaf. Remove that leaf first.")
            elif not self.in_place and path[:i] not in self._copied:
                child = node._data[key] = child._like(child._data.copy(), child._batch, child._names)
            self._copied.add(path[:i])
            nodes.append(child)
        return nodes

    def put(self, path: Path, value: Any) -> None:
        """Set `path` to a user's value."""
        try:
            nodes = self._open(path)
            parent = nodes[-1]
            if self.in_place and value is not None and parent._data.get(path[-1]) is value:  # as in `td[key] += 1`
                return
            if self.in_place and isinstance(value, Node):
                self._labels.append((value, value._names, value._device))
            if type(value) is list and sequence_kind(parent._data.get(path[-1])) is list and holds_tensors(value):
                entry = admit_sequence(parent, value, len(path))  # as in `tree.set(key, tree[key][:-1])`
            else:
                entry = admit(parent, parent._accept(path[-1], value), len(path))
            if self.in_place and isinstance(entry, Node):
                inside = [entry] + [e for _, e in walk(entry, branches=True) if isinstance(e, Node)]
                if any(a is b for a in nodes for b in inside):
                    raise ValueError("a tree cannot contain itself. Insert a copy() of it instead.")
            self._store(parent, path[-1], entry)
        except Exception as error:
            blame(error, *path)
            raise
        if path in self._copied:
            self._copied = {copied for copied in self._copied if copied[: len(path)] != path}

    def merge(self, source: Any, prefix: Path = ()) -> None:
        """Put each entry of `source`. Where both sides have a child, merge the two."""
        if not prefix and type(source) is not dict and not isinstance(source, Node) and is_foreign(source):
            source = admit(self.tree._plain()._make({}, ()), source, 0)
        for key, value in list(fields_of(crossed(source, self.tree)).items()):
            path = prefix + as_path(key)
            if isinstance(value, (Node, Mapping)) and isinstance(find(self.tree, path), Node):
                self.merge(value, path)
            else:
                self.put(path, value)

    def remove(self, paths: Sequence[Path]) -> None:
        """Delete those of `paths` that exist. This cannot be undone, so it comes last."""
        doomed = [(self._open(path)[-1], path[-1]) for path in paths if find(self.tree, path) is not None]
        if self.in_place:
            for node, _ in doomed:
                node._check_unlocked()
        for node, key in doomed:
            node._data.pop(key, None)

    def rename(self, old: Path, new: Path, safe: bool) -> None:
        """Move the entry at `old` to `new`, which must be free if `safe`."""
        entry = lookup(self.tree, old)
        if old == new:
            return
        if new[: len(old)] == old:  # down into itself
            for key in reversed(new[len(old) :]):
                entry = {key: entry}
            self.put(old, entry)
            return
        if safe and find(self.tree, new) is not None:
            raise KeyError(f"cannot rename {show(old)} to {show(new)}, which exists. Remove that key first.")
        self.put(new, entry)
        if old[: len(new)] != new:
            self.remove([old])


def chosen_paths(node: Node, chosen: Callable[[Path, Any], object], prefix: Path = ()) -> list[Path]:
    """The paths of the leaves that are `chosen`. A child stands for its leaves if it has some, and all are."""
    found = []
    for key, entry in node._data.items():
        path = (*prefix, key)
        if not isinstance(entry, Node):
            found += [path] if chosen(path, unwrap(entry)) else []
        elif below := chosen_paths(entry, chosen, path):
            found += [path] if below == [(*path, name) for name in entry._data] else below
    return found


def pick(node: N, paths: Sequence[Path]) -> N:
    """A tree with only `paths`, which exist, in the order in which they are given."""
    below: dict[str, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    data = {key: node._data[key] if () in rest else pick(node._data[key], rest) for key, rest in below.items()}
    return node._like(data, node._batch, node._names)
