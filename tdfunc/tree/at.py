"""The pure row updates of `tree.at[index]`."""

import math
from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from tdfunc.core.edit import Edit
from tdfunc.core.index import index_device, indexed_batch, normalize
from tdfunc.core.join import Join
from tdfunc.core.node import N
from tdfunc.core.rows import Plan, Write
from tdfunc.errors import blame
from tdfunc.leaves.base import on_device_of, with_ndim
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import is_dense

Put = Callable[[Tensor, Tensor, Tensor], Tensor]


def _category(dtype: torch.dtype) -> int:
    """The order behind `torch.can_cast`, which does not compile."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _set(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.index_put((positions,), source)


def _add(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.index_put((positions,), source, accumulate=True)


def _mul(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.scatter_reduce(0, with_ndim(positions, source.ndim).expand(source.shape), source, "prod")


class RowUpdates(Generic[N]):
    """Some rows of a tree, as `tree.at[index]` gives them. Each method returns an updated copy of the whole tree.

    The value is a tree or mapping with some of the keys, a number, or a tensor that broadcasts to the rows' batch size.
    """

    def __init__(self, tree: N, index: Any) -> None:
        self._tree = tree
        self._items = normalize(index, tree._batch)
        self._lead = indexed_batch(self._items, tree._batch)

    def set(self, value: Any) -> N:
        """Replace the rows."""
        return self._apply(_set, value)

    def add(self, value: Any) -> N:
        """Add to the rows. A row that is indexed twice is added to twice."""
        return self._apply(_add, value)

    def mul(self, value: Any) -> N:
        """Multiply the rows. A row that is indexed twice is multiplied twice."""
        return self._apply(_mul, value)

    def _kernel(self, put: Put) -> Callable[[Any], Tensor]:
        """Out of place and through flat positions, so that it works under vmap whichever side is mapped."""
        old, n, count = self._tree._batch, len(self._tree._batch), math.prod(self._lead)
        positions = torch.arange(math.prod(old), device=index_device(self._items)).view(old)[self._items].flatten()

        def kernel(pair: Any) -> Tensor:
            target, source = pair
            if put is not _set and _category(source.dtype) > _category(target.dtype):
                raise TypeError(f"a {source.dtype} value would be cut to {target.dtype}. Convert the leaf first.")
            features = target.shape[n:]
            flat, source = target.reshape((math.prod(old), *features)), source.to(target).reshape((count, *features))
            return put(flat, on_device_of(positions, target), source).view(target.shape)

        return kernel

    def _written(self, write: Write, put: Put = _set) -> Any:
        """A copy of one leaf, with the rows written."""
        join = Join(self._kernel(put), len(self._tree._batch), self._tree._batch)
        return join.entries([write.target, write.source], [write.holder._batch, write.lead])

    def _apply(self, put: Put, value: Any) -> N:
        plan, kernel = Plan(self._tree, self._lead, value, allocate=False), self._kernel(put)
        with Edit(self._tree._copy() if not self._tree._frozen else self._tree) as edit:
            for path, entry in plan.new:
                edit.put(path, entry)
            for write in plan.writes:
                try:
                    if is_dense(write.target):
                        leaf = kernel((write.target, write.source))
                    elif put is _set:
                        leaf = self._written(write)
                    elif isinstance(write.target, (Constant, Column)):
                        continue
                    else:
                        raise TypeError("ragged rows can be set, but not added to or multiplied. Compute, then set.")
                except Exception as error:
                    blame(error, *write.path)
                    raise
                edit.put(write.path, leaf)
        return edit.tree


class At(Generic[N]):
    """What `tree.at` gives, waiting for an index."""

    def __init__(self, tree: N) -> None:
        self._tree = tree

    def __getitem__(self, index: Any) -> RowUpdates[N]:
        return RowUpdates(self._tree, index)
