"""Reading a tree: its entries and its description."""

import math
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any, overload

import torch
from torch import Tensor

from tdfunc.core.edit import find, lookup
from tdfunc.core.node import Node
from tdfunc.core.traverse import to_python, walk
from tdfunc.keys import NestedKey, as_path
from tdfunc.leaves.column import Column, unwrap
from tdfunc.leaves.constant import Constant

MISSING: Any = object()


class _NestedKeys(KeysView[Any]):
    """The keys at every depth. Asking for one does not list them all."""

    def __init__(self, tree: "Reading", leaves_only: bool, sort: bool) -> None:
        self._tree, self._leaves_only, self._sort = tree, leaves_only, sort

    def __contains__(self, key: object) -> bool:
        entry = find(self._tree, as_path(key))
        return entry is not None and not (self._leaves_only and isinstance(entry, Node))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tree._entries(True, self._leaves_only, self._sort))

    def __len__(self) -> int:
        return len(self._tree._entries(True, self._leaves_only, False))

    def __repr__(self) -> str:
        return f"keys({list(self)})"


class Reading(Node):
    """The methods that read keys and describe the batch."""

    def _expose(self, entry: Any) -> Any:
        """An entry as `get`, `values` and `items` give it."""
        return unwrap(entry)

    def _entries(self, include_nested: bool, leaves_only: bool, sort: bool) -> Any:
        entries = self._data
        if include_nested:
            entries = {path[0] if len(path) == 1 else path: v for path, v in walk(self, branches=not leaves_only)}
        elif leaves_only:
            entries = {key: value for key, value in entries.items() if not isinstance(value, Node)}
        return {key: entries[key] for key in sorted(entries.keys(), key=as_path)} if sort else entries

    def get(self, key: NestedKey, default: Any = None) -> Any:
        """The entry at `key`, or `default`."""
        entry = find(self, as_path(key))
        return default if entry is None else self._expose(entry)

    def get_non_tensor(self, key: NestedKey, default: Any = MISSING) -> Any:
        """The value of a constant, or the values of a column as a list. Without `default`, the key must exist."""
        if default is not MISSING and key not in self:
            return default
        entry = lookup(self, as_path(key))
        return entry.tolist() if isinstance(entry, Column) else unwrap(entry)

    def __contains__(self, key: object) -> bool:
        return find(self, as_path(key)) is not None

    def keys(self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False) -> KeysView[Any]:
        """The keys, in insertion order.

        >>> list(tdfunc.freeze({"a": 1, "n": {"b": 2}}).keys(include_nested=True, leaves_only=True))
        ['a', ('n', 'b')]

        Args:
            include_nested: Also give the keys inside children, as tuples.
            leaves_only: Leave out the keys of children.
            sort: Use alphabetical order.
        """
        if include_nested and not torch.compiler.is_compiling():
            return _NestedKeys(self, leaves_only, sort)
        return self._entries(include_nested, leaves_only, sort).keys()

    def values(self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False) -> ValuesView[Any]:
        """The entries, in the order of `keys`."""
        return {k: self._expose(v) for k, v in self._entries(include_nested, leaves_only, sort).items()}.values()

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> ItemsView[Any, Any]:
        """Pairs of key and entry, in the order of `keys`."""
        return {k: self._expose(v) for k, v in self._entries(include_nested, leaves_only, sort).items()}.items()

    @property
    def sorted_keys(self) -> list[str]:
        """The top-level keys in alphabetical order."""
        return sorted(self._data.keys())

    def is_empty(self) -> bool:
        """Whether there is no leaf at any depth."""
        return all(isinstance(value, Reading) and value.is_empty() for value in self._data.values())

    def entry_class(self, key: NestedKey) -> type:
        """The type of `get(key)`."""
        return type(self._expose(lookup(self, as_path(key))))

    def get_item_shape(self, key: NestedKey) -> torch.Size:
        """The shape of an entry, with -1 where ragged rows differ."""
        entry = lookup(self, as_path(key))
        return torch.Size(self._batch if isinstance(entry, Constant) else entry.shape)

    def to_dict(self) -> dict[str, Any]:
        """Nested plain dicts of the same tensors. A constant gives its value, and a column a list."""
        return to_python(self)

    @property
    def batch_size(self) -> torch.Size:
        """The dims that lead the shape of every leaf."""
        return torch.Size(self._batch)

    @property
    def shape(self) -> torch.Size:
        """The same as `batch_size`."""
        return torch.Size(self._batch)

    @property
    def ndim(self) -> int:
        """The number of batch dims."""
        return len(self._batch)

    @property
    def batch_dims(self) -> int:
        """The same as `ndim`."""
        return len(self._batch)

    def dim(self) -> int:
        """The same as `ndim`."""
        return len(self._batch)

    ndimension = dim

    def numel(self) -> int:
        """The number of rows: the product of the batch size."""
        return math.prod(self._batch)

    @overload
    def size(self) -> torch.Size: ...
    @overload
    def size(self, dim: int | str) -> int: ...
    def size(self, dim: int | str | None = None) -> torch.Size | int:
        """The batch size, or that of one batch dim."""
        return self.batch_size if dim is None else self._batch[self._dim(dim)]

    @property
    def names(self) -> list[str | None]:
        """A name or `None` for each batch dim."""
        return list(self._names or (None,) * len(self._batch))

    @property
    def device(self) -> torch.device | None:
        """The device given to the constructor or to `to`, to which new entries move. `None` if none was given."""
        return self._device

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the tensors, or `None` if there are none. If they differ, an `AttributeError` lists them."""
        dtypes = {leaf.dtype: path for path, leaf in walk(self) if getattr(leaf, "dtype", None) is not None}
        if len(dtypes) > 1:
            listed = ", ".join(f"{dtype} at {path}" for dtype, path in dtypes.items())
            raise AttributeError(f"the leaves have several dtypes: {listed}. Ask one leaf, or convert with to(dtype).")
        return next(iter(dtypes), None)

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires gradients."""
        return any([isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in walk(self)])

    def __len__(self) -> int:
        return self._batch[0] if self._batch else 0

    def __bool__(self) -> bool:
        raise RuntimeError("a tree has no truth value. Use tree.is_empty(), tree.all(), tree.any() or `is not None`.")

    def _ipython_key_completions_(self) -> list[Any]:
        return list(self.keys(True))
