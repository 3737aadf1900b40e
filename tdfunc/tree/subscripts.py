"""The methods that take rows out of a tree, or give it with other rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.batch import as_sizes
from tdfunc.core.edit import Edit, lookup
from tdfunc.core.index import (
    ITERATION,
    copy_from_last,
    flat_positions,
    index_node,
    indexed_batch,
    last_writers,
    may_repeat,
    normalize,
    order_dims,
    probe,
)
from tdfunc.core.join import Join
from tdfunc.core.node import N, Node
from tdfunc.core.numbers import category
from tdfunc.core.packed import packed_as
from tdfunc.core.pairwise import pointwise
from tdfunc.core.rows import Plan, Write
from tdfunc.errors import MismatchError, blame
from tdfunc.keys import NestedKey, as_path, is_key
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, Placed, is_passed_over, removed, unwrap, with_ndim
from tdfunc.leaves.plain import as_bits, is_readable, signed
from tdfunc.leaves.ragged import is_dense
from tdfunc.tree.arithmetic import keep_python_values
from tdfunc.typing import Dim, Index, Shape

# The pure row updates of `tree.at[index]`.

V = TypeVar("V")
Put = Callable[[Tensor, Tensor, Tensor], Tensor]


def _set(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.index_put((positions,), source)


def _add(flat: Tensor, positions: Tensor, source: Tensor) -> Tensor:
    return flat.index_put((positions,), source, accumulate=True)


def _scatter(reduce: str) -> Put:
    return lambda flat, at, source: flat.scatter_reduce(
        0, with_ndim(at, source.ndim).expand(source.shape), source, reduce
    )


_PUTS: dict[str, Put] = {
    "set": _set,
    "add": _add,
    "mul": _scatter("prod"),
    "min": _scatter("amin"),
    "max": _scatter("amax"),
}
#: Where no row is named twice, these combine old rows with new ones. `jit` compiles that, but no scatter that reduces.
_COMBINATIONS = {"mul": torch.mul, "min": torch.minimum, "max": torch.maximum}


class Updates(Generic[V]):
    """What `tree.at[index]` and `tdfunc.at(x)[index]` give. Each method returns an updated copy of the whole.

    For a tree, a value is a tree or mapping with some of the keys, a number, or a tensor that broadcasts to the rows.
    For a tensor, it is a number or a tensor that broadcasts to `x[index]`.
    """

    def __init__(self, update: Callable[[str, object], V]) -> None:
        self._update = update

    def set(self, value: object) -> V:
        """Replace the rows. A row that is indexed twice gets the last of its values.

        Args:
            value: The new rows.

        Returns:
            The updated copy.
        """
        return self._update("set", value)

    def add(self, value: object) -> V:
        """Add to the rows. A row that is indexed twice is added to twice.

        Args:
            value: What to add.

        Returns:
            The updated copy.
        """
        return self._update("add", value)

    def mul(self, value: object) -> V:
        """Multiply the rows. A row that is indexed twice is multiplied twice.

        Args:
            value: The factors.

        Returns:
            The updated copy.
        """
        return self._update("mul", value)

    def min(self, value: object) -> V:
        """Lower each element of the rows to the least of itself and the values for it.

        Args:
            value: The upper bounds.

        Returns:
            The updated copy.
        """
        return self._update("min", value)

    def max(self, value: object) -> V:
        """Raise each element of the rows to the greatest of itself and the values for it.

        Args:
            value: The lower bounds.

        Returns:
            The updated copy.
        """
        return self._update("max", value)


class At(Generic[V]):
    """What `tree.at` and `tdfunc.at(x)` give, waiting for an index."""

    def __init__(self, update: Callable[[V, Index, str, object], V], whole: V) -> None:
        self._update, self._whole = update, whole

    def __getitem__(self, index: Index) -> Updates[V]:
        return Updates(lambda how, value: self._update(self._whole, index, how, value))


class Rows:
    """Some rows of a tree, named by a normalized index, and how to make copies of its leaves with other such rows."""

    def __init__(self, tree: Node, index: Index) -> None:
        self.batch, self.items = tree._batch, normalize(index, tree._batch)
        #: The batch size of the rows.
        self.lead = indexed_batch(self.items, tree._batch)

    def kernel(self, how: str) -> Callable[[Any], Tensor]:
        """Out of place and through flat positions, so that it works under vmap whichever side is mapped."""
        old, n, count = self.batch, len(self.batch), math.prod(self.lead)
        positions = flat_positions(self.items, old)
        repeats = how != "add" and may_repeat(self.items, old)
        placed, last = Placed(positions), Placed(last_writers(positions)) if repeats and how == "set" else None
        compares = how in ("min", "max")

        def kernel(pair: Any) -> Tensor:
            target, source = pair
            if how != "set" and category(source.dtype) > category(target.dtype):
                raise TypeError(f"a {source.dtype} value would be cut to {target.dtype}. Convert the leaf first.")
            if how != "set" and target.dtype in (torch.float16, torch.bfloat16):
                return kernel((target.float(), source)).to(target.dtype)  # as in torch, only the result is rounded
            if compares and category(target.dtype) == 1 and target.dtype != torch.int64:  # a bound must not wrap around
                limits = torch.iinfo(target.dtype)
                source = source.long().clamp(limits.min, limits.max)
            if (how == "set" or (category(target.dtype) == 1 and not compares)) and signed(target) is not target:
                return kernel((signed(target), signed(source.to(target)))).view(target.dtype)
            features, at = target.shape[n:], placed.on_device_of(target)
            flat, source = target.reshape((math.prod(old), *features)), source.to(target).reshape((count, *features))
            if last is not None:
                source = copy_from_last(source, last.on_device_of(target))
            if how in _COMBINATIONS and not repeats:
                return _set(flat, at, _COMBINATIONS[how](flat[at], source)).view(target.shape)
            return _PUTS[how](flat, at, source).view(target.shape)

        return kernel

    def written(self, write: Write) -> Any:
        """A copy of a leaf of any kind, with the rows set."""
        join = Join(self.kernel("set"), len(self.batch), self.batch)
        return join.entries([write.target, write.source], [write.holder._batch, write.lead])


def _is_uncounted_mask(index: object, batch: Shape) -> bool:
    """Whether `index` is a mask of the leading dims that is traced or mapped, so that its rows have no count."""
    if not isinstance(index, Tensor) or index.dtype != torch.bool or index.shape != batch[: index.ndim]:
        return False
    return not is_readable(index, anywhere=True)


def updated(tree: N, index: Any, how: str, value: Any) -> N:
    """`tree.at[index].set(value)`, or the update of another name. The result is packed if `tree` is."""
    is_scalar = isinstance(value, (int, float, complex)) or (isinstance(value, Tensor) and not value.ndim)
    if is_scalar and _is_uncounted_mask(index, tree._batch):
        sides = with_ndim(index, len(tree._batch)), updated(tree, (), how, value), tree
        return pointwise(torch.where, sides, lambda args, batch: keep_python_values(args[1:], batch))
    rows = Rows(tree, index)
    plan, kernel = Plan(tree, rows.lead, value, allocate=False, cast=how == "set"), rows.kernel(how)
    with Edit(tree if tree._frozen else tree._copy()) as edit:
        for path, entry in plan.new:
            edit.put(path, entry)
        for write in plan.writes:
            try:
                if is_dense(write.target):
                    leaf = kernel((write.target, write.source))
                elif how == "set":
                    leaf = rows.written(write)
                elif is_passed_over(write.target):
                    continue
                else:
                    raise TypeError(f"ragged rows can be set, but do not take {how}. Compute the rows, then set them.")
            except Exception as error:
                blame(error, *write.path)
                raise
            edit.put(write.path, leaf)
    return packed_as(tree, edit.tree)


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
        if self._on_read is not None:
            self._on_read(entry)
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
        """Pure row updates: `tree.at[index].set(value)`, `.add`, `.mul`, `.min` and `.max` return a new tree.

        >>> tdfunc.freeze({"x": [1, 2, 3]}, [3]).at[1:].add(10)["x"]
        tensor([ 1, 12, 13])
        """
        return At(updated, self)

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
        return order_dims(self, groups)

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
