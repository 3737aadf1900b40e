"""What a tree holds: tensors, and `Entry` objects that know how to follow a batch operation."""

import math
import multiprocessing.context
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[str | None, ...]
LeafFn: TypeAlias = Callable[[Tensor], Tensor]
SplitFn: TypeAlias = Callable[[Tensor], Sequence[Tensor]]
#: Turns the names of the old batch dims into those of the new ones. `None` keeps them.
Rename: TypeAlias = Callable[[Names], Names] | None


def inserted(dim: int, count: int = 1) -> Callable[[Names], Names]:
    """The `Rename` for `count` new dims at `dim`."""
    return lambda names: names[:dim] + (None,) * count + names[dim:]


def removed(dim: int) -> Callable[[Names], Names]:
    """The `Rename` for an operation that drops `dim`."""
    return lambda names: names[:dim] + names[dim + 1 :]


def beside(operand: Tensor, x: Tensor) -> Tensor:
    """An index or mask on the device of `x`, which may be a leaf's codes on the CPU."""
    return operand if operand.device == x.device else operand.to(x.device)


def padded(x: Tensor, ndim: int, at: int | None = None) -> Tensor:
    """`x` with dims of size 1 inserted at `at` (by default, last) until it has `ndim` dims."""
    if x.ndim >= ndim:
        return x
    return x[(slice(None),) * (x.ndim if at is None else at) + (None,) * (ndim - x.ndim)]


class Entry:
    """Anything in a tree other than a tensor: a child, a constant, a column or ragged rows."""

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Any:
        """Follow `fn`, which turns the leading dims `old` of any tensor into `new`. `None` means no entry."""
        raise NotImplementedError

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        """As `_move`, for an operation with one result for each of `news`."""
        raise NotImplementedError

    def _map(self, fn: LeafFn) -> Any:
        """Apply `fn`, which keeps shapes, to the tensors that hold the user's data."""
        return self


def move(entry: Any, fn: LeafFn, old: Shape, new: Shape) -> Any:
    """`Entry._move` for a tensor, an entry or `None`."""
    if isinstance(entry, Entry):
        return entry._move(fn, old, new)
    return None if entry is None else fn(entry)


def take(entry: Any, lead: Shape, rows: Tensor) -> Any:
    """Gather `rows` of an entry, numbered as if its leading dims `lead` were flattened."""
    total, n = math.prod(lead), len(lead)
    return move(entry, lambda x: x.reshape((total, *x.shape[n:]))[rows], lead, tuple(rows.shape))


def kept_for_spawn(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keep tensors that were made for pickling alive until a process that is being spawned has opened their memory."""
    starting = multiprocessing.context.get_spawning_popen()
    if starting is not None:
        vars(starting).setdefault("tdfunc_arguments", []).append(arguments)
    return arguments


def same_value(a: Any, b: Any) -> bool:
    """Whether two Python values are interchangeable. In doubt, as for lists of arrays, they are not."""
    if a is b:
        return True
    try:
        if type(a) is not type(b):
            return False
        if isinstance(a, (Tensor, np.ndarray, np.generic)):
            return a.dtype == b.dtype and a.shape == b.shape and bool((a == b).all())
        return (a == b) is True
    except (ValueError, RuntimeError):
        return False


class Leaf(Entry):
    """An entry that is not a child. Code that loops over `items()` may convert it along with the tensors."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """`Tensor.to` on any tensors inside."""
        return self._map(lambda x: x.to(*args, **kwargs))

    def clone(self) -> Any:
        """A copy. Python values are shared."""
        return self._map(torch.clone)


class Viewing:
    """Marks a function for `_map` that gives the same memory. A column's codes then go through it too."""

    def __init__(self, fn: LeafFn) -> None:
        self.fn = fn

    def __call__(self, x: Tensor) -> Tensor:
        return self.fn(x)


class Constant(Leaf):
    """One Python value for all rows of a tree. It is exported under tensordict's name, `NonTensorData`.

    Wrap a number or a list in it to keep that from becoming a tensor or a column.

    >>> tdfunc.freeze({"step": tdfunc.NonTensorData(3)}, [4])[1:]["step"]
    3

    Args:
        data: The value.
        batch_size: The shape that the wrapper reports. In a tree, a constant fits every batch size.
        device: Accepted for tensordict's sake.
    """

    #: Whether this came out of a batch operation, so that its tree may be a view of another.
    _moved = False
    #: Whether this is the value of a column in a single row. Stored in a tree, it is a column again.
    _cell = False
    #: Whether this is a plain list, which becomes a column if the tree is given a batch size that it matches.
    _listed = False

    def __init__(self, data: Any, batch_size: Any = None, device: Any = None) -> None:
        self._value: Any = data._value if isinstance(data, Constant) else data
        self._batch = () if batch_size is None else (batch_size,) if isinstance(batch_size, int) else tuple(batch_size)

    @property
    def data(self) -> Any:
        """The value."""
        return self._value

    @property
    def batch_size(self) -> torch.Size:
        """The batch size of the `TensorDict` that gave out this wrapper."""
        return torch.Size(self._batch)

    @property
    def shape(self) -> torch.Size:
        """The same as `batch_size`."""
        return torch.Size(self._batch)

    def __getitem__(self, index: Any) -> "Constant":
        return Constant(self._value, torch.empty(()).expand(self._batch)[index].shape)

    def tolist(self) -> Any:
        """The value once for each row of `batch_size`, in nested lists."""
        return [self[0].tolist() for _ in range(self._batch[0])] if self._batch else self._value

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> "Constant":
        if self._moved:
            return self
        moved = Constant(self._value)
        moved._moved = True
        return moved

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        return [self._move(lambda x: x, old, old)] * len(news)

    def _map(self, fn: LeafFn) -> "Constant":
        return Constant(self._value) if self._moved else self

    def __eq__(self, other: object) -> bool:
        return same_value(self._value, other._value if isinstance(other, Constant) else other)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self._value,)

    def __repr__(self) -> str:
        return f"NonTensorData({self._value!r})"
