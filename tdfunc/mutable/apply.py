"""`apply` and its variants."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch import Tensor

from tdfunc.core.batch import as_batch, surviving_device
from tdfunc.core.construct import admit
from tdfunc.core.edit import Edit, find
from tdfunc.core.node import N, Node
from tdfunc.core.pairwise import kept_apart, map_nodes
from tdfunc.core.traverse import walk
from tdfunc.errors import blame
from tdfunc.keys import Path
from tdfunc.leaves.constant import UnbatchedTensor
from tdfunc.leaves.entry import Entry, unwrap
from tdfunc.leaves.ragged import Ragged
from tdfunc.mutable.structure import is_hollow
from tdfunc.mutable.writable import Writable
from tdfunc.transforms.map import map_trees
from tdfunc.tree.arithmetic import as_operand
from tdfunc.tree.base import Tree
from tdfunc.tree.reading import MISSING, IsLeaf
from tdfunc.typing import BatchSize, Device, DimNames, Shape


class _WithPath:
    """Marks a function that takes a leaf's path as its first argument."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn = fn

    def __call__(self, *args: object) -> object:
        return self.fn(*args)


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


def _without_empty_children(result: N, source: Node, all_of_them: bool) -> N:
    """Drop the children that have no leaf: all of them, or those that had some in `source`."""
    if not all_of_them and len(walk(result)) >= len(walk(source)):
        return result
    hollow = [path for path, child in walk(result, branches=True) if is_hollow(child)]
    with Edit(result) as edit:
        edit.remove([path for path in hollow if all_of_them or not is_hollow(find(source, path))])
    return edit.tree


class Applying(Writable):
    """The methods that call a function on each leaf."""

    def apply(
        self,
        fn: Callable[..., object],
        *others: Tree | Mapping[str, object],
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: DimNames | None = None,
        inplace: bool = False,
        filter_empty: bool | None = None,
        default: object = MISSING,
        call_on_nested: bool = False,
        is_leaf: IsLeaf = None,
        propagate_lock: bool = False,
        out: Self | None = None,
    ) -> Self:
        """Call a function on each tensor. Keys for which it returns `None` are left out.

        >>> td = tdfunc.TensorDict(a=1, b=2)
        >>> td.apply(torch.add, {"a": 10}, default=0).to_dict()
        {'a': tensor(11), 'b': tensor(2)}

        Args:
            fn: Takes a tensor of this tree, and the one under the same key in each of `others`.
            others: More trees, which may have more keys.
            batch_size: The batch size of the result, if `fn` changes it.
            device: The device of the result.
            names: The dim names of the result.
            inplace: Write the results into this tree's tensors.
            filter_empty: Leave out the children that have no leaves: all, none, or by default those that lost theirs.
            default: What `fn` gets in place of an entry that one of `others` lacks.
            call_on_nested: Call `fn` on each top-level entry, children included, and go no deeper.
            is_leaf: Tells by its class whether `fn` gets an entry. Other children are entered, and other leaves kept.
            propagate_lock: Lock the result if this tree is locked.
            out: A tree to update with the results.

        Returns:
            A new tree, or else `out`, or with `inplace` this tree.
        """
        trees = [as_operand(self, other) for other in others]
        with_path = fn.fn if isinstance(fn, _WithPath) else None
        if default is MISSING and is_leaf is None and not call_on_nested:
            keys = (
                [key for key, v in walk(self, branches=True) if not isinstance(v, Node) or not v._data] if trees else []
            )
            trees = [tree.select(*keys) if isinstance(tree, Tree) else tree for tree in trees]
            result = map_trees(with_path or fn, self, trees, None if with_path is None else (), batch_size, prune=True)
        else:
            by_entry = _ByEntry(with_path or (lambda _, *entries: fn(*entries)), default, is_leaf, call_on_nested)
            result = by_entry.tree(self, trees, self._batch if batch_size is None else as_batch(batch_size))
        if inplace:
            return self._write((), result, allocate=False)
        if filter_empty is not False:
            result = _without_empty_children(result, self, bool(filter_empty))
        result = result if device is None else result.to(device)
        result = result if names is None else result.rename(*names)
        if out is not None:
            return out.update(result, inplace=True) if out.is_locked else out.update(result)
        return result.lock_() if propagate_lock and self._locked else result

    def named_apply(
        self, fn: Callable[..., object], *others: Tree | Mapping[str, object], nested_keys: bool = False, **options: Any
    ) -> Self:
        """Call a function on each tensor and its key.

        Args:
            fn: Takes a key, this tree's tensor there, and the one in each of `others`.
            others: More trees, which may have more keys.
            nested_keys: Give `fn` the whole key, and not only its last part.
            options: Those of `apply`.

        Returns:
            What `apply` returns.
        """

        def named(path: Path, *leaves: object) -> object:
            return fn(path if nested_keys and len(path) > 1 else path[-1], *leaves)

        return Applying.apply(self, _WithPath(named), *others, **options)

    def apply_(self, fn: Callable[..., object], *others: Tree | Mapping[str, object], **options: Any) -> Self:
        """Call a function on each tensor, and write the result into that tensor.

        Args:
            fn: Takes a tensor of this tree, and the one under the same key in each of `others`.
            others: More trees, which may have more keys.
            options: Those of `apply`.

        Returns:
            This tree.
        """
        return self.apply(fn, *others, inplace=True, **options)
