"""The methods that take rows out of a tree, or give it with other rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, overload

import numpy as np
import torch
from torch import Tensor

from tdfunc.core import dims
from tdfunc.core.batch import as_sizes
from tdfunc.core.edit import Edit, lookup
from tdfunc.core.index import (
    ITERATION,
    as_bits,
    copy_from_last,
    flat_positions,
    index_node,
    indexed_batch,
    last_writers,
    may_repeat,
    normalize,
    probe,
    signed,
)
from tdfunc.core.join import Join
from tdfunc.core.node import N, Node
from tdfunc.core.numbers import category
from tdfunc.core.packed import packed_as
from tdfunc.core.rows import Plan, Write
from tdfunc.errors import MismatchError, blame
from tdfunc.keys import NestedKey, as_path, is_key
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, Placed, is_passed_over, removed, unwrap, with_ndim
from tdfunc.leaves.ragged import is_dense
from tdfunc.typing import Dim, Index

# The pure row updates of `tree.at[index]`.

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
                    elif is_passed_over(write.target):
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


# The methods that take rows out of a tree.


class Indexing(Node):
    """Indexing by key and by row, and cutting along a batch dim."""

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

    def split(self, split_size: int | Sequence[int], dim: Dim = 0) -> tuple[Self, ...]:
        """Cut the batch along `dim` into views of one size (the last may be smaller), or of the listed sizes."""
        at = self._dim(dim)
        total, sizes = self._batch[at], as_sizes([split_size])
        if not isinstance(split_size, (list, tuple)) and (sizes[0] > 0 or not total):
            step = max(sizes[0], 1)
            whole = [step for _ in range((total - 1) // step)]  # compiled, this fixes the count but not the sizes
            sizes = (*whole, total - step * len(whole))
        if sum(sizes) != total or (sizes and min(sizes) < 0):
            raise MismatchError(f"split: the sizes {list(sizes)} do not add up to {total}, the size of dim {at}.")
        before, after = self._batch[:at], self._batch[at + 1 :]
        news = [(*before, size, *after) for size in sizes]
        return tuple(self._split(lambda x: x.split_with_sizes(sizes, at), self._batch, news))

    def chunk(self, chunks: int, dim: Dim = 0) -> tuple[Self, ...]:
        """Cut the batch along `dim` into at most `chunks` views, as `torch.chunk` does."""
        total = self._batch[self._dim(dim)]
        if chunks < 1:
            raise ValueError(f"chunk needs at least one chunk, not {chunks}.")
        return self.split((total + chunks - 1) // chunks if total else [0] * chunks, dim)

    def unbind(self, dim: Dim = 0) -> tuple[Self, ...]:
        """The rows along `dim`, as views. `tdfunc.stack` is the inverse."""
        at, old = self._dim(dim), self._batch
        return tuple(self._split(lambda x: x.unbind(at), old, [old[:at] + old[at + 1 :]] * old[at], removed(at)))

    def tensor_split(self, indices_or_sections: int | Sequence[int] | Tensor, dim: Dim = 0) -> tuple[Self, ...]:
        """Cut the batch along `dim` into this many views of nearly equal size, or at these positions."""
        at = self._dim(dim)
        cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
        news = [tuple(piece.shape) for piece in probe(self._batch).tensor_split(cuts, at)]
        return tuple(self._split(lambda x: x.tensor_split(cuts, at), self._batch, news))
