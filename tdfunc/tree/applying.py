"""The walk behind `TensorDict.apply`: `tdfunc.map` with tensordict's options."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tdfunc.core.batch import as_batch, surviving_device
from tdfunc.core.construct import admit, require_tree
from tdfunc.core.edit import Edit, find
from tdfunc.core.node import N, Node
from tdfunc.core.pairwise import kept_apart, map_nodes, map_rebatched
from tdfunc.core.traverse import is_hollow, walk
from tdfunc.errors import blame
from tdfunc.keys import Path
from tdfunc.leaves.constant import UnbatchedTensor
from tdfunc.leaves.entry import Entry, unwrap
from tdfunc.leaves.ragged import Ragged
from tdfunc.tree.arithmetic import as_operand
from tdfunc.tree.reading import MISSING, IsLeaf
from tdfunc.typing import BatchSize, Shape


@dataclasses.dataclass
class WithPath:
    """A function that takes a key before the entries: the last part of their path, or if `nested` all of it."""

    fn: Callable[..., object]
    nested: bool

    def __call__(self, path: Path, *entries: object) -> object:
        return self.fn(path if self.nested and len(path) > 1 else path[-1], *entries)


@dataclasses.dataclass
class _ByEntry:
    """`apply` for the options that `tdfunc.map` lacks: `fn` may get whole children, and defaults for missing keys."""

    #: Takes the path first.
    fn: Callable[..., object]
    default: object
    is_leaf: IsLeaf
    call_on_nested: bool

    def _takes(self, entry: object) -> bool:
        if self.call_on_nested or (self.is_leaf is not None and self.is_leaf(type(entry))):
            return True
        return self.is_leaf is None and not isinstance(entry, Entry)

    def _counterpart(self, other: Any, path: Path) -> Any:
        entry = find(other, path[-1:])
        if entry is None and self.default is MISSING:
            raise KeyError("one of the other trees lacks this key. Pass default= to stand in for it.")
        return entry

    def _entry(self, result: Node, node: Any, others: Sequence[Any], path: Path) -> Any:
        entry, paired = node._data[path[-1]], [self._counterpart(other, path) for other in others]
        if isinstance(entry, Ragged) and not self.call_on_nested:
            present = [other.select(path[-1]) for other, found in zip(others, paired, strict=True) if found is not None]

            def on_rows(rows: Tensor, *rest: Tensor) -> object:
                given = iter(rest)
                return self.fn(path, rows, *[self.default if found is None else next(given) for found in paired])

            return find(map_nodes(on_rows, [node.select(path[-1]), *present], prune=True), path[-1:])
        if isinstance(entry, UnbatchedTensor):
            value = self.fn(path, entry.data, *[self.default if found is None else unwrap(found) for found in paired])
            value = kept_apart(value, node, others, paired)
            return UnbatchedTensor(value) if isinstance(value, Tensor) else value
        if self._takes(entry):
            given = [self.default if found is None else node._expose(found) for found in paired]
            value = self.fn(path, entry if isinstance(entry, Node) else node._expose(entry), *given)
            return kept_apart(value, node, others, paired)
        if isinstance(entry, Node):
            return self.tree(entry, paired, result._batch + entry._batch[len(node._batch) :], path)
        return entry._map(lambda x: x) if isinstance(entry, Entry) else entry

    def tree(self, node: N, others: Sequence[Any], batch: Shape, prefix: Path = ()) -> N:
        """The results for `node`, in a tree with this batch size."""
        result = node._like({}, batch, node._names if batch == node._batch else None)
        result._device = None
        for key in list(node._data):
            try:
                if (value := self._entry(result, node, others, (*prefix, key))) is not None:
                    result._data[key] = admit(result, value, len(prefix) + 1)
            except Exception as error:
                blame(error, key)
                raise
        result._device = surviving_device(node._device, result._data)
        return result


def without_empty_children(result: N, source: Node, all_of_them: bool) -> N:
    """Drop the children that have no leaf: all of them, or those that had some in `source`."""
    if not all_of_them and len(walk(result)) >= len(walk(source)):
        return result
    hollow = [path for path, child in walk(result, branches=True) if is_hollow(child)]
    with Edit(result) as edit:
        edit.remove([path for path in hollow if all_of_them or not is_hollow(find(source, path))])
    return edit.tree


def applied(
    fn: Callable[..., object],
    tree: N,
    others: Sequence[object],
    batch_size: BatchSize | None,
    default: object,
    is_leaf: IsLeaf,
    call_on_nested: bool,
) -> N:
    """The results of `fn` that are not `None`. `TensorDict.apply` describes the arguments."""
    trees = [as_operand(tree, other) for other in others]
    for other in trees:
        require_tree(other, "apply")
    batch, path = None if batch_size is None else as_batch(batch_size), () if isinstance(fn, WithPath) else None
    if default is not MISSING or is_leaf is not None or call_on_nested:
        with_path = fn if isinstance(fn, WithPath) else lambda _, *entries: fn(*entries)
        return _ByEntry(with_path, default, is_leaf, call_on_nested).tree(
            tree, trees, tree._batch if batch is None else batch
        )
    if trees:  # they may have more keys
        keys = [key for key, entry in walk(tree, branches=True) if not isinstance(entry, Node) or not entry._data]
        trees = [other.select(*keys) for other in trees]
    if batch is None:
        return map_nodes(fn, [tree, *trees], path, prune=True)
    return map_rebatched(fn, [tree, *trees], path, batch, prune=True)
