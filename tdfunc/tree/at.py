"""The pure row updates of `tree.at[index]`."""

import math
from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from tdfunc.core.edit import Edit
from tdfunc.core.index import indexed_batch, normalize
from tdfunc.core.join import Join
from tdfunc.core.node import N
from tdfunc.core.numbers import category
from tdfunc.core.packed import packed_as
from tdfunc.core.repeats import copy_from_last, flat_positions, last_writers, may_repeat
from tdfunc.core.rows import Plan, Write
from tdfunc.core.unsigned import signed
from tdfunc.errors import blame
from tdfunc.leaves.base import Placed, is_python_value, with_ndim
from tdfunc.leaves.ragged import is_dense
from tdfunc.typing import Index

Put = Callable[[Tensor, Tensor, Tensor], Tensor]


def _set(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.index_put((positions,), source)


def _add(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.index_put((positions,), source, accumulate=True)


def _mul(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.scatter_reduce(0, with_ndim(positions, source.ndim).expand(source.shape), source, "prod")


class RowUpdates(Generic[N]):
    """Some rows of a tree, as `tree.at[index]` gives them. Each method returns an updated copy of the whole tree."""

    def __init__(self, tree: N, index: Any) -> None:
        self._tree = tree
        self._items = normalize(index, tree._batch)
        self._lead = indexed_batch(self._items, tree._batch)

    def set(self, value: object) -> N:
        """Replace the rows. A row that is indexed twice gets the last of its values.

        Args:
            value: A tree or mapping with some of the keys, a number, or a tensor that broadcasts to the rows.

        Returns:
            A copy of the whole tree, which is packed if this one is.
        """
        return self._apply(_set, value)

    def add(self, value: object) -> N:
        """Add to the rows. A row that is indexed twice is added to twice.

        Args:
            value: A tree or mapping with some of the keys, a number, or a tensor that broadcasts to the rows.

        Returns:
            A copy of the whole tree, which is packed if this one is.
        """
        return self._apply(_add, value)

    def mul(self, value: object) -> N:
        """Multiply the rows. A row that is indexed twice is multiplied twice.

        Args:
            value: A tree or mapping with some of the keys, a number, or a tensor that broadcasts to the rows.

        Returns:
            A copy of the whole tree, which is packed if this one is.
        """
        return self._apply(_mul, value)

    def _kernel(self, put: Put) -> Callable[[Any], Tensor]:
        """Out of place and through flat positions, so that it works under vmap whichever side is mapped."""
        old, n, count = self._tree._batch, len(self._tree._batch), math.prod(self._lead)
        positions = flat_positions(self._items, old)
        repeats = put is _set and may_repeat(self._items, old)
        placed, last = Placed(positions), Placed(last_writers(positions)) if repeats else None

        def kernel(pair: Any) -> Tensor:
            target, source = pair
            if put is not _set and category(source.dtype) > category(target.dtype):
                raise TypeError(f"a {source.dtype} value would be cut to {target.dtype}. Convert the leaf first.")
            if put is not _set and target.dtype in (torch.float16, torch.bfloat16):
                return kernel((target.float(), source)).to(target.dtype)  # as in torch, only the result is rounded
            if (put is _set or category(target.dtype) == 1) and (bits := signed(target)) is not target:
                return kernel((bits, signed(source.to(target)))).view(target.dtype)
            features = target.shape[n:]
            flat, source = target.reshape((math.prod(old), *features)), source.to(target).reshape((count, *features))
            if last is not None:
                source = copy_from_last(source, last.on_device_of(target))
            return put(flat, placed.on_device_of(target), source).view(target.shape)

        return kernel

    def _written(self, write: Write, put: Put = _set) -> Any:
        """A copy of one leaf, with the rows written."""
        join = Join(self._kernel(put), len(self._tree._batch), self._tree._batch)
        return join.entries([write.target, write.source], [write.holder._batch, write.lead])

    def _apply(self, put: Put, value: Any) -> N:
        plan, kernel = Plan(self._tree, self._lead, value, allocate=False, cast=put is _set), self._kernel(put)
        with Edit(self._tree._copy() if not self._tree._frozen else self._tree) as edit:
            for path, entry in plan.new:
                edit.put(path, entry)
            for write in plan.writes:
                try:
                    if is_dense(write.target):
                        leaf = kernel((write.target, write.source))
                    elif put is _set:
                        leaf = self._written(write)
                    elif is_python_value(write.target):
                        continue
                    else:
                        raise TypeError("ragged rows can be set, but not added to or multiplied. Compute, then set.")
                except Exception as error:
                    blame(error, *write.path)
                    raise
                edit.put(write.path, leaf)
        return packed_as(self._tree, edit.tree)


class At(Generic[N]):
    """What `tree.at` gives, waiting for an index."""

    def __init__(self, tree: N) -> None:
        self._tree = tree

    def __getitem__(self, index: Index) -> RowUpdates[N]:
        return RowUpdates(self._tree, index)
