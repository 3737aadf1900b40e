"""Reading a tree's keys and entries."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.edit import find, lookup
from tdfunc.core.node import Node
from tdfunc.core.traverse import divide, to_python, walk
from tdfunc.keys import NestedKey, as_path
from tdfunc.leaves.base import is_python_value, unwrap
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.tree.description import Describing

MISSING: Any = object()
#: Takes the class of an entry, and says whether `leaves_only` lists it.
IsLeaf: TypeAlias = Callable[[type], bool] | None


def _counts_as_leaf(entry: object, is_leaf: IsLeaf) -> bool:
    return not isinstance(entry, Node) if is_leaf is None else is_leaf(type(entry))


class _NestedKeys(KeysView[Any]):
    """The keys at every depth. Asking for one does not list them all."""

    def __init__(self, tree: "Reading", leaves_only: bool, is_leaf: IsLeaf, sort: bool) -> None:
        self._tree, self._leaves_only, self._is_leaf, self._sort = tree, leaves_only, is_leaf, sort

    def __contains__(self, key: object) -> bool:
        entry = find(self._tree, as_path(key))
        return entry is not None and (not self._leaves_only or _counts_as_leaf(entry, self._is_leaf))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tree._entries(True, self._leaves_only, self._sort, self._is_leaf))

    def __len__(self) -> int:
        return len(self._tree._entries(True, self._leaves_only, False, self._is_leaf))

    def __repr__(self) -> str:
        return f"keys({list(self)})"


class Reading(Describing):
    """The methods that read keys and entries. An entry may be a tensor, a tree or any Python value, so it is `Any`."""

    def _expose(self, entry: Any) -> Any:
        """An entry as `get`, `values` and `items` give it."""
        return unwrap(entry)

    def _entries(self, include_nested: bool, leaves_only: bool, sort: bool, is_leaf: IsLeaf = None) -> Any:
        entries = self._data
        if include_nested:
            found = walk(self, branches=not leaves_only or is_leaf is not None)
            entries = {path[0] if len(path) == 1 else path: entry for path, entry in found}
        if leaves_only and not (include_nested and is_leaf is None):
            entries = {key: entry for key, entry in entries.items() if _counts_as_leaf(entry, is_leaf)}
        return {key: entries[key] for key in sorted(entries.keys(), key=as_path)} if sort else entries

    def get(self, key: NestedKey, default: object = None) -> Any:
        """Look up a key that may be missing.

        >>> t = tdfunc.freeze({"n": {"x": [1, 2]}})
        >>> t.get(("n", "x")), t.get("typo", 0)
        (tensor([1, 2]), 0)

        Args:
            key: A string, or a tuple of strings.
            default: What to give if there is no such key.

        Returns:
            The entry, or `default`.
        """
        entry = find(self, as_path(key))
        return default if entry is None else self._expose(entry)

    def get_non_tensor(self, key: NestedKey, default: object = MISSING) -> Any:
        """Read a constant or a column as plain Python values.

        Args:
            key: A string, or a tuple of strings.
            default: What to give if there is no such key. Without it, that raises a `KeyError`.

        Returns:
            The value of a constant, or the values of a column as a list.
        """
        if default is not MISSING and key not in self:
            return default
        entry = lookup(self, as_path(key))
        return entry.tolist() if isinstance(entry, Column) else unwrap(entry)

    def __contains__(self, key: object) -> bool:
        return find(self, as_path(key)) is not None

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: IsLeaf = None, *, sort: bool = False
    ) -> KeysView[Any]:
        """The keys, in insertion order.

        >>> list(tdfunc.freeze({"a": 1, "n": {"b": 2}}).keys(include_nested=True, leaves_only=True))
        ['a', ('n', 'b')]

        Args:
            include_nested: Also give the keys inside children, as tuples.
            leaves_only: Leave out the keys of children.
            is_leaf: With `leaves_only`, takes the class of each entry and says whether to list it.
            sort: Use alphabetical order.

        Returns:
            A view of the keys, which can be iterated and searched with `in`.
        """
        if include_nested and not torch.compiler.is_compiling():
            return _NestedKeys(self, leaves_only, is_leaf, sort)
        return self._entries(include_nested, leaves_only, sort, is_leaf).keys()

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: IsLeaf = None, *, sort: bool = False
    ) -> ValuesView[Any]:
        """The entries, in the order of `keys`.

        Args:
            include_nested: Also give the entries inside children.
            leaves_only: Leave out the children themselves.
            is_leaf: With `leaves_only`, takes the class of each entry and says whether to list it.
            sort: Use the alphabetical order of the keys.

        Returns:
            A view of the entries as `get` gives them.
        """
        entries = self._entries(include_nested, leaves_only, sort, is_leaf)
        return {key: self._expose(entry) for key, entry in entries.items()}.values()

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: IsLeaf = None, *, sort: bool = False
    ) -> ItemsView[Any, Any]:
        """The keys with their entries, in the order of `keys`.

        Args:
            include_nested: Also give the entries inside children, with tuples as keys.
            leaves_only: Leave out the children themselves.
            is_leaf: With `leaves_only`, takes the class of each entry and says whether to list it.
            sort: Use the alphabetical order of the keys.

        Returns:
            A view of pairs of key and entry.
        """
        entries = self._entries(include_nested, leaves_only, sort, is_leaf)
        return {key: self._expose(entry) for key, entry in entries.items()}.items()

    def non_tensor_items(self, include_nested: bool = False) -> tuple[tuple[Any, Any], ...]:
        """The constants and columns.

        Args:
            include_nested: Also give those inside children.

        Returns:
            Pairs of key and entry, as `items` gives them.
        """
        entries = self._entries(include_nested, True, False)
        return tuple([(key, self._expose(entry)) for key, entry in entries.items() if is_python_value(entry)])

    @property
    def sorted_keys(self) -> list[str]:
        """The top-level keys in alphabetical order."""
        return sorted(self._data.keys())

    def is_empty(self) -> bool:
        """Tell an empty tree, since `bool(tree)` raises.

        Returns:
            Whether there is no leaf at any depth.
        """
        return all(isinstance(value, Reading) and value.is_empty() for value in self._data.values())

    def is_non_tensor(self, key: NestedKey) -> bool:
        """Tell Python values from tensors and children.

        Args:
            key: A key that exists.

        Returns:
            Whether its entry is a constant or a column.
        """
        return is_python_value(lookup(self, as_path(key)))

    def entry_class(self, key: NestedKey) -> type:
        """Tell what kind of entry a key has.

        Args:
            key: A key that exists.

        Returns:
            The type of `get(key)`.
        """
        return type(self._expose(lookup(self, as_path(key))))

    def get_item_shape(self, key: NestedKey) -> torch.Size:
        """The shape of an entry of any kind.

        Args:
            key: A key that exists.

        Returns:
            Its shape, with -1 where ragged rows differ. A constant has the batch size.
        """
        entry = lookup(self, as_path(key))
        return torch.Size(self._batch if isinstance(entry, Constant) else entry.shape)

    def to_dict(self, *, retain_none: bool = True, convert_tensors: bool | Literal["numpy"] = False) -> dict[str, Any]:
        """This tree in plain Python containers, which share its tensors.

        >>> tdfunc.freeze({"n": {"x": [1, 2]}, "word": ["a", "b"]}, [2]).to_dict()
        {'n': {'x': tensor([1, 2])}, 'word': ['a', 'b']}

        Args:
            retain_none: With `False`, leave out the constants that are `None`.
            convert_tensors: Give each tensor as nested lists, or with `"numpy"` as an array.

        Returns:
            Nested dicts. A sequence is a tuple or a list, a constant its value, and a column a list.
        """
        tree = (
            self if retain_none else divide(self, lambda _, leaf: isinstance(leaf, Constant) and leaf.data is None)[1]
        )
        if not convert_tensors:
            return to_python(tree)
        return to_python(tree, (lambda x: x.numpy(force=True)) if convert_tensors == "numpy" else Tensor.tolist)

    def _ipython_key_completions_(self) -> list[Any]:
        return list(self.keys(True))
