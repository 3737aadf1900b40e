"""What a tree holds: tensors, and `Entry` objects that know how to follow a batch operation."""

import math
import multiprocessing.context
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from tdfunc._torch import is_vmapped, transform_level, without_transforms
from tdfunc.typing import Names, Shape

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


def on_device_of(operand: Tensor, x: Tensor) -> Tensor:
    """An index or mask on the device of `x`, which may be a leaf's codes on the CPU."""
    return operand if operand.device == x.device else operand.to(x.device)


class Placed:
    """An index or mask that many leaves need. It is copied once to each of their devices."""

    def __init__(self, operand: Tensor) -> None:
        self._operand, self._copies = operand, [operand]

    def on_device_of(self, x: Tensor) -> Tensor:
        """The operand on the device of `x`."""
        for copy in self._copies:
            if copy.device == x.device:
                return copy
        self._copies.append(self._operand.to(x.device))
        return self._copies[-1]


def to_list(x: Tensor) -> Any:
    """`x.tolist()` for codes and offsets. Under `grad`, torch 2.9 cannot read them without unwrapping."""
    if torch.compiler.is_compiling() or transform_level() is None or is_vmapped(x):
        return x.tolist()
    with without_transforms():
        return torch.func.debug_unwrap(x).tolist()


def with_ndim(x: Tensor, ndim: int, at: int | None = None) -> Tensor:
    """`x` with dims of size 1 inserted at `at` (by default, last) until it has `ndim` dims."""
    if x.ndim >= ndim:
        return x
    return x[(slice(None),) * (x.ndim if at is None else at) + (None,) * (ndim - x.ndim)]


class Entry:
    """Anything in a tree other than a tensor: a child, a constant, a column or ragged rows."""

    #: Whether this holds Python values, which arithmetic and per-leaf functions pass over: a constant or a column.
    _is_python_value = False
    #: Whether those values are integers or booleans that may have gaps, which nothing that computes may pass over.
    _has_numbers = False

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Any:
        """Follow `fn`, which turns the leading dims `old` of any tensor into `new`. `None` means no entry."""
        raise NotImplementedError

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        """As `_move`, for an operation with one result for each of `news`."""
        raise NotImplementedError

    def _map(self, fn: LeafFn) -> Any:
        """Apply `fn`, which keeps shapes, to the tensors that hold the user's data."""
        return self

    def _lead_shape(self) -> Shape | None:
        """The dims that may be batch dims, or `None` if this entry fits any batch size."""
        return None

    def _tensors(self) -> list[Tensor]:
        """The tensors that hold the user's data."""
        found = []

        def note(x: Tensor) -> Tensor:
            found.append(x)
            return x

        self._map(note)
        return found

    def _unwrapped(self) -> Any:
        """This entry as `tree[key]` gives it."""
        return self


def is_python_value(entry: object) -> bool:
    """Whether an entry is a constant or a column."""
    return isinstance(entry, Entry) and entry._is_python_value


def is_passed_over(entry: object) -> bool:
    """`is_python_value`, for an operation that computes with the numbers in a tree. It raises rather than skip any."""
    if isinstance(entry, Entry) and entry._has_numbers:
        raise TypeError(
            "these integers or booleans may have gaps, which a tensor cannot hold. Call double() on the tree to get "
            "NaN in the gaps, fill them with tree[key].to_tensor(gap=0), or exclude this key."
        )
    return is_python_value(entry)


def unwrap(entry: Any) -> Any:
    """An entry as `tree[key]` gives it: a constant, a column's only row and a sequence become plain Python values."""
    return entry._unwrapped() if isinstance(entry, Entry) else entry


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


class Leaf(Entry):
    """An entry that is not a child. Code that loops over `items()` may convert it along with the tensors."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """`Tensor.to` on any tensors inside.

        Args:
            args: A device, a dtype or a tensor, as for `Tensor.to`.
            kwargs: Its keywords.

        Returns:
            A leaf of the same kind.
        """
        return self._map(lambda x: x.to(*args, **kwargs))

    def clone(self) -> Self:
        """Copy this leaf.

        Returns:
            A leaf with copies of any tensors inside. Python values are shared.
        """
        return self._map(torch.clone)


class Viewing:
    """Marks a function for `_map` that gives the same memory. A column's codes then go through it too."""

    def __init__(self, fn: LeafFn) -> None:
        self.fn = fn

    def __call__(self, x: Tensor) -> Tensor:
        return self.fn(x)
