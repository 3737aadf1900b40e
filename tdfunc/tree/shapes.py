"""Shape operations. Each is the tensor's operation of that name, applied to the batch dims of every leaf."""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.batch import as_names, as_sizes, relabel
from tdfunc.core.index import probe
from tdfunc.core.node import Node
from tdfunc.core.padding import pad
from tdfunc.core.rows import expand_to
from tdfunc.errors import MismatchError
from tdfunc.leaves.entry import Placed, inserted, removed
from tdfunc.leaves.plain import as_bits
from tdfunc.typing import Dim, Names, Shape

#: One size among several arguments, or all of them in one.
Sizes: TypeAlias = int | Sequence[int]


def _resolve(sizes: Shape, old: Shape) -> Shape:
    """`sizes`, which must hold as many rows as `old`, with its -1 worked out."""
    total, known = math.prod(old), math.prod([size for size in sizes if size != -1])
    new = tuple([total // known if size == -1 else size for size in sizes]) if known else sizes
    if math.prod(new) != total or sizes.count(-1) > 1 or (new and min(new) < 0):
        raise MismatchError(f"the shape {list(sizes)} is invalid for the batch dims {list(old)}, with {total} rows.")
    return new


def _kept_names(names: Names, old: Shape, new: Shape) -> Names:
    """Across a reshape, dims at either end keep their names for as long as they keep their sizes."""
    room = min(len(old), len(new))
    head = next((i for i in range(room) if old[i] != new[i]), room)
    tail = next((i for i in range(room - head) if old[-1 - i] != new[-1 - i]), room - head)
    return names[:head] + (None,) * (len(new) - head - tail) + names[len(old) - tail :]


class Shaping(Node):
    """Shape operations. A dim is a position among the batch dims, from either end, or a dim's name."""

    def _dims(self, *given: Dim | Sequence[Dim]) -> list[int]:
        """The positions of distinct dims, given as `f(0, 1)` or as `f([0, 1])`."""
        dims: Any = given[0] if len(given) == 1 and isinstance(given[0], (list, tuple)) else given
        found = [self._dim(dim) for dim in dims]
        if len(set(found)) != len(found):
            raise ValueError(f"the dims {dims} repeat a dim of the batch size {list(self._batch)}.")
        return found

    def _sized(self, dim: int, size: int) -> Shape:
        return (*self._batch[:dim], size, *self._batch[dim + 1 :])

    def _reshape(self, op: Callable[..., Tensor], new: Shape, rename: Callable[[Names], Names] | None = None) -> Self:
        old, n = self._batch, len(self._batch)
        return self._move(
            lambda x: op(x, new + x.shape[n:]),
            old,
            new,
            (lambda names: _kept_names(names, old, new)) if rename is None else rename,
        )

    def reshape(self, *shape: Sizes) -> Self:
        """Give the batch another shape. One size may be -1.

        >>> tdfunc.freeze({"x": torch.zeros(6, 5)}, [6]).reshape(2, -1)["x"].shape
        torch.Size([2, 3, 5])
        """
        return self._reshape(torch.reshape, _resolve(as_sizes(shape), self._batch))

    def view(self, *shape: Sizes, size: Sequence[int] | None = None) -> Self:
        """As `reshape`, but raises rather than copy a leaf."""
        return self._reshape(
            lambda x, shape: x.view(shape), _resolve(as_sizes(shape if size is None else size), self._batch)
        )

    def flatten(self, start_dim: Dim = 0, end_dim: Dim = -1) -> Self:
        """Merge the batch dims from `start_dim` to `end_dim`, both included."""
        if not self._batch:
            return self.unsqueeze(0)
        a, b, old = self._dim(start_dim), self._dim(end_dim) + 1, self._batch
        if a >= b:
            raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
        new = (*old[:a], math.prod(old[a:b]), *old[b:])
        return self._reshape(torch.reshape, new, lambda names: names if b == a + 1 else (*names[:a], None, *names[b:]))

    def unflatten(self, dim: Dim, unflattened_size: Sequence[int]) -> Self:
        """Split one batch dim into several. One size may be -1."""
        at, old = self._dim(dim), self._batch
        sizes = _resolve(as_sizes(unflattened_size), old[at : at + 1])
        new = old[:at] + sizes + old[at + 1 :]
        return self._reshape(torch.reshape, new, lambda names: inserted(at, len(sizes))(removed(at)(names)))

    def squeeze(self, dim: Dim | Sequence[Dim] | None = None) -> Self:
        """Drop batch dims of size 1: all of them, or those among `dim`."""
        old = self._batch
        dims = tuple([d for d in (range(len(old)) if dim is None else self._dims(dim)) if old[d] == 1])
        kept = [d for d in range(len(old)) if d not in dims]
        new = tuple([old[d] for d in kept])
        return self._move(lambda x: x.squeeze(dims), old, new, lambda names: tuple([names[d] for d in kept]))

    def unsqueeze(self, dim: int) -> Self:
        """Insert a batch dim of size 1."""
        at, old = self._dim(dim, 1), self._batch
        return self._move(lambda x: x.unsqueeze(at), old, (*old[:at], 1, *old[at:]), inserted(at))

    def permute(self, *dims: Dim | Sequence[Dim]) -> Self:
        """Reorder all batch dims."""
        order, old = self._dims(*dims), self._batch
        if len(order) != len(old):
            raise MismatchError(f"permute: {order} does not list every dim of the batch size {list(old)}.")
        return self._move(
            lambda x: x.permute([*order, *range(len(old), x.ndim)]),
            old,
            tuple([old[d] for d in order]),
            lambda names: tuple([names[d] for d in order]),
        )

    def transpose(self, dim0: Dim, dim1: Dim) -> Self:
        """Swap two batch dims."""
        a, b = self._dim(dim0), self._dim(dim1)
        return self.permute([b if d == a else a if d == b else d for d in range(len(self._batch))])

    def swapaxes(self, axis0: Dim, axis1: Dim) -> Self:
        """The same as `transpose`."""
        return self.transpose(axis0, axis1)

    swapdims = transpose

    def movedim(self, source: Dim | Sequence[Dim], destination: Dim | Sequence[Dim]) -> Self:
        """Move batch dims to new positions. The others keep their order."""
        sources, places = self._dims(source), self._dims(destination)
        if len(sources) != len(places):
            raise MismatchError(f"movedim: {source} and {destination} list different numbers of dims.")
        order = [d for d in range(len(self._batch)) if d not in sources]
        for place, d in sorted(zip(places, sources, strict=True)):
            order.insert(place, d)
        return self.permute(order)

    moveaxis = movedim

    def expand(self, *shape: Sizes) -> Self:
        """Broadcast the batch to a larger shape, without copying. -1 keeps a size."""
        try:
            new = tuple(probe(self._batch).expand(as_sizes(shape)).shape)
        except RuntimeError:
            raise MismatchError(
                f"cannot expand the batch size {list(self._batch)} to {list(as_sizes(shape))}. New dims go in front, "
                "and only dims of size 1 grow."
            ) from None
        return self._copy() if new == self._batch else expand_to(self, self._batch, new)

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        """The same as `expand`."""
        return self.expand(shape)

    def expand_as(self, other: Tensor | Node) -> Self:
        """`expand` to the shape of a tensor, or to the batch size of a tree."""
        return self.expand(other._batch if isinstance(other, Node) else tuple(other.shape))

    def tile(self, *dims: Sizes) -> Self:
        """`repeat`, where counts that are left out in front are 1."""
        counts = as_sizes(dims)
        return self.repeat((1,) * (len(self._batch) - len(counts)) + counts)

    def repeat(self, *repeats: Sizes) -> Self:
        """Tile the batch. Extra counts add leading dims."""
        counts, old = as_sizes(repeats), self._batch
        added = len(counts) - len(old)
        if added < 0 or (counts and min(counts) < 0):
            raise MismatchError(f"repeat: {list(counts)} needs a count of 0 or more for each dim of {list(old)}.")
        new = tuple([count * size for count, size in zip(counts, (1,) * added + old, strict=True)])
        return self._move(lambda x: x.repeat(counts + (1,) * (x.ndim - len(old))), old, new, inserted(0, added))

    def repeat_interleave(
        self, repeats: int | Tensor, dim: Dim | None = None, *, output_size: int | None = None
    ) -> Self:
        """Repeat each row along `dim`, by one count or by a count for each. With no `dim`, flatten the batch first."""
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0, output_size=output_size)
        at = self._dim(dim)
        device = repeats.device if isinstance(repeats, Tensor) else "cpu"
        rows = torch.arange(self._batch[at], device=device).repeat_interleave(repeats, output_size=output_size)
        placed, new = Placed(rows), self._sized(at, rows.shape[0])
        return self._move(as_bits(lambda x: x.index_select(at, placed.on_device_of(x))), self._batch, new)

    def narrow(self, dim: Dim, start: int | Tensor, length: int) -> Self:
        """`length` rows along `dim`, from `start` on. That may be a tensor with no dims, traced or mapped."""
        at = self._dim(dim)
        new = tuple(probe(self._batch).narrow(at, 0 if isinstance(start, Tensor) else start, length).shape)
        return self._move(lambda x: x.narrow(at, start, length), self._batch, new)

    def flip(self, *dims: Dim | Sequence[Dim]) -> Self:
        """Reverse the rows along these batch dims."""
        found = self._dims(*dims)
        return self._move(as_bits(lambda x: x.flip(found)), self._batch, self._batch)

    def roll(self, shifts: int | Sequence[int], dims: Dim | Sequence[Dim] | None = None) -> Self:
        """Shift rows along `dims`, wrapping around. With no `dims`, shift them in flattened order."""
        old, steps = self._batch, as_sizes([shifts])
        if dims is None:
            n, total = len(old), math.prod(old)
            return self._move(lambda x: x.reshape((total, *x.shape[n:])).roll(steps, 0).reshape(x.shape), old, old)
        found = [self._dim(dim) for dim in (dims if isinstance(dims, (list, tuple)) else [dims])]  # type: ignore[arg-type]
        if len(found) != len(steps):
            raise MismatchError(f"roll: the shifts {list(steps)} and the dims {found} differ in number.")
        return self._move(lambda x: x.roll(steps, found), old, old)

    def pad(self, pad_size: Sequence[int], value: float = 0) -> Self:
        """Add rows at the ends of batch dims, as `tdfunc.pad` does.

        Args:
            pad_size: `[before, after]` for dim 0, then for dim 1, and so on.
            value: The value of the added elements. Columns get `None`.

        Returns:
            A tree with the larger batch size.
        """
        return pad(self, pad_size, value)

    def rename(self, *names: str | None, **renames: str | None) -> Self:
        """Name the batch dims.

        >>> tdfunc.freeze({}, [2, 3]).rename("env", "time").rename(time="step").names
        ['env', 'step']

        Args:
            names: A name or `None` for each batch dim. A single `None` drops all names.
            renames: New names, by the old ones.

        Returns:
            A tree with the same leaves.
        """
        new = list(self._names or (None,) * len(self._batch))
        for old, name in renames.items():
            new[self._dim(old)] = name
        if names:
            new = [None] * len(new) if names == (None,) else list(names)
        as_names(new, self._batch)
        return relabel(self, tuple(new), self._device)

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name batch dims that have no name yet.

        Args:
            names: A name or `None` for each batch dim. An ellipsis stands for the dims whose names stay as they are.

        Returns:
            A tree with these names. A dim that has another name already raises.
        """
        old, given = self._names or (None,) * len(self._batch), list(names)
        if ... in given or "..." in given:
            at = given.index(... if ... in given else "...")
            given[at : at + 1] = old[at : at + len(old) - len(given) + 1]
        new = as_names(given, self._batch) or (None,) * len(old)  # type: ignore[arg-type]
        if any([a is not None and a != b for a, b in zip(old, new, strict=True)]):
            raise MismatchError(f"refine_names: cannot change the names {list(old)} to {list(new)}. Use rename.")
        return relabel(self, new, self._device)
