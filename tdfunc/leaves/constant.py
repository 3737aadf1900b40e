"""Constants: one Python value for all rows of a tree."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from tdfunc.leaves.base import Leaf, LeafFn, Rename, SplitFn
from tdfunc.leaves.equality import equal_value
from tdfunc.leaves.equality import same_value as same_value
from tdfunc.typing import BatchSize, Device, Index, Shape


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

    _is_python_value = True
    #: Whether this stays a constant where the strings of separate rows make a column.
    _describes_all_rows = False
    #: Whether this came out of a batch operation, so that its tree may be a view of another.
    _moved = False
    #: Whether its tree was taken out of a batch as a row, so that the value is known to hold for other rows too.
    _from_batch = False
    #: Whether this is the value of a column in a single row. Stored in a tree, it is a column again.
    _cell = False
    #: Whether this is a plain list, which becomes a column if the tree is given a batch size that it matches.
    _listed = False

    def __init__(self, data: object, batch_size: BatchSize | None = None, device: Device | None = None) -> None:
        self._value: Any = data._value if isinstance(data, Constant) else data
        sizes: Any = (batch_size,) if isinstance(batch_size, int) else batch_size
        self._batch: Shape = () if sizes is None else tuple(sizes)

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

    def __getitem__(self, index: Index) -> "Constant":
        return Constant(self._value, torch.empty((), device="cpu").expand(self._batch)[index].shape)

    def tolist(self) -> Any:
        """Spell the constant out.

        Returns:
            The value once for each row of `batch_size`, in nested lists.
        """
        return [self[0].tolist() for _ in range(self._batch[0])] if self._batch else self._value

    def _fresh(self) -> Self:
        """A constant of the same kind and value, with no batch size and no record of where it came from."""
        return type(self)(self._value)

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> "Constant":
        from_batch = self._from_batch or len(new) < len(old)
        if self._moved and from_batch == self._from_batch:
            return self
        moved = self._fresh()
        moved._moved, moved._from_batch = True, from_batch
        return moved

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        return [self._move(lambda x: x, old, news[0] if news else old)] * len(news)

    def _map(self, fn: LeafFn) -> "Constant":
        if not self._moved:
            return self
        copy = self._fresh()
        copy._from_batch = self._from_batch
        return copy

    def _unwrapped(self) -> Any:
        return self._value

    def __eq__(self, other: object) -> bool:
        return equal_value(self._value, other._value if isinstance(other, Constant) else other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._value,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._value!r})"
