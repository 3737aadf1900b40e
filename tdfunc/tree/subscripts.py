"""The methods that take rows out of a tree."""

from collections.abc import Iterator, Sequence
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from tdfunc.core import dims
from tdfunc.core.edit import lookup
from tdfunc.core.index import ITERATION, index_node, probe
from tdfunc.core.node import Node
from tdfunc.core.unsigned import as_bits
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, as_path, is_key
from tdfunc.leaves.base import Entry, Placed, unwrap, with_ndim
from tdfunc.leaves.constant import Constant
from tdfunc.tree.at import At
from tdfunc.typing import Dim, Index


class Indexing(Node):
    """Indexing by key and by row."""

    @overload
    def __getitem__(self, index: str | tuple[str | tuple[str, ...], ...]) -> Any: ...
    @overload
    def __getitem__(self, index: Index) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        """The entry at a key, or the rows at any index that torch takes, applied to the batch dims."""
        entry: Any = self
        if type(index) is str:
            entry = self._data.get(index)
        elif type(index) is tuple and index and type(index[0]) is str:
            for key in index:
                entry = entry._data.get(key) if isinstance(entry, Node) and type(key) is str else None
        elif is_key(index):
            entry = None
        else:
            return index_node(self, index)
        if entry is None:
            entry = lookup(self, as_path(index))
        return entry._unwrapped() if isinstance(entry, Entry) else entry

    def __getitems__(self, indices: Sequence[int]) -> Self:
        """A `DataLoader`'s whole batch, at one gather for each leaf."""
        return index_node(self, torch.from_numpy(np.array(indices, dtype=np.int64)))

    def __iter__(self) -> Iterator[Self]:
        if not self._batch:
            raise TypeError(f"this tree has no batch dim to iterate over. {ITERATION}")
        return iter(self[i] for i in range(self._batch[0]))

    def __reversed__(self) -> Iterator[Self]:
        return iter(self[i] for i in reversed(range(self._batch[self._dim(0)])))

    @property
    def at(self) -> At[Self]:
        """Pure row updates: `tree.at[index].set(value)`, `.add(value)` and `.mul(value)` return a new tree.

        >>> tdfunc.freeze({"x": [1, 2, 3]}, [3]).at[1:].add(10)["x"]
        tensor([ 1, 12, 13])
        """
        return At(self)

    def get_at(self, key: NestedKey, index: Index, default: object = None) -> Any:
        """Read some rows of one entry.

        Args:
            key: A string, or a tuple of strings.
            index: Any index that the entry takes.
            default: What to give if there is no such key.

        Returns:
            `tree[key][index]`, or `default`. A constant gives its value.
        """
        try:
            entry = lookup(self, as_path(key))
        except KeyError:
            return default
        if isinstance(entry, Node):
            return unwrap(entry[index])  # type: ignore[index]
        return entry.data if isinstance(entry, Constant) else entry[index]

    def masked_select(self, mask: Tensor) -> Self:
        """Take the rows where a mask is true.

        Args:
            mask: Booleans that cover the leading batch dims, which become one.

        Returns:
            The same as `tree[mask]`.
        """
        if mask.dtype != torch.bool:
            raise TypeError(f"masked_select takes a boolean mask, not {mask.dtype}. For positions, use tree[index].")
        while mask.ndim > len(self._batch) and mask.shape[-1] == 1:
            mask = mask[..., 0]
        return index_node(self, mask)

    def gather(self, dim: Dim, index: Tensor) -> Self:
        """Take rows as `torch.gather` does.

        Args:
            dim: The batch dim along which to take them.
            index: Positions, with one dim for each batch dim.

        Returns:
            A tree whose batch size is the shape of `index`.
        """
        at, n, new = self._dim(dim), len(self._batch), tuple(index.shape)
        if index.ndim != n:
            raise MismatchError(f"gather: the index {list(new)} needs one dim for each in {list(self._batch)}.")
        probe(self._batch, index.device).gather(at, index)
        placed = Placed(index)
        return self._move(
            as_bits(lambda x: x.gather(at, with_ndim(placed.on_device_of(x), x.ndim).expand(new + x.shape[n:]))),
            self._batch,
            new,
        )

    def order(self, *groups: object) -> Self:
        """Turn first-class dims from `functorch.dim` back into batch dims.

        Args:
            groups: The dims, in their new order. A tuple of dims becomes one.

        Returns:
            A tree with those dims in front.
        """
        return dims.order(self, groups)
