"""Constants: one Python value for all rows of a tree, and how such values are compared."""

import datetime
import decimal
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tdfunc.keys import MAX_DEPTH
from tdfunc.leaves.entry import Leaf, LeafFn, Rename, SplitFn
from tdfunc.typing import BatchSize, Device, Index, Shape

#: Equal values of these types can still differ, as 0.0 and -0.0 do, and then they print differently.
_TOLD_BY_REPR = (float, complex, decimal.Decimal, datetime.datetime, datetime.time, range, np.generic)


def equal_value(a: Any, b: Any) -> bool:
    """`a == b` as Python has it, so that 1 equals 1.0 and `"a"` equals `np.str_("a")`. Arrays compare as a whole."""
    if type(a) is str and type(b) is str:
        return a == b
    try:
        if any([isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0 for value in (a, b)]):
            return a is b or (np.shape(a) == np.shape(b) and bool((a == b).all()))
        return bool(a == b)
    except (ValueError, RuntimeError, TypeError, AttributeError):  # such as lists of arrays, which have no one answer
        return a is b


def same_value(a: Any, b: Any) -> bool:
    """Whether one value can stand in for the other: equal, and of the same types throughout. In doubt, it cannot."""
    if a is b:
        return True
    try:
        if type(a) is not type(b):
            return False
        if isinstance(a, (Tensor, np.ndarray, np.generic)):
            return a.dtype == b.dtype and a.shape == b.shape and bool((a == b).all())
        return (a == b) is True and (isinstance(a, (str, int)) or _alike(a, b, 0))
    except (ValueError, RuntimeError):
        return False


def _alike(a: Any, b: Any, depth: int) -> bool:
    """Whether two equal values also agree in what `==` overlooks."""
    if a is b or depth > MAX_DEPTH:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, _TOLD_BY_REPR):
        return repr(a) == repr(b)
    if isinstance(a, (tuple, list)):
        pairs = list(zip(a, b, strict=True))
    elif isinstance(a, (Mapping, set, frozenset)):
        keys = {key: key for key in b}
        pairs = [(key, keys[key]) for key in a] + ([(a[key], b[key]) for key in a] if isinstance(a, Mapping) else [])
    else:
        names = getattr(a, "__dataclass_fields__", None) or getattr(a, "__dict__", ())
        pairs = [(getattr(a, name, None), getattr(b, name, None)) for name in names]
        pairs = [(x, y) for x, y in pairs if equal_value(x, y)]  # the others are no part of the value, like a cache
    return all([_alike(x, y, depth + 1) for x, y in pairs])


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


class MetaData(Constant):
    """A constant that describes a whole dataset. Unlike a plain string, it stays a constant when rows are collated.

    >>> rows = [tdfunc.freeze({"unit": tdfunc.MetaData("m"), "label": "cat"})] * 2
    >>> batch = torch.utils.data.default_collate(rows)
    >>> batch["unit"], batch["label"].tolist()
    ('m', ['cat', 'cat'])

    Args:
        data: The value.
        batch_size: As for `NonTensorData`.
        device: Accepted for tensordict's sake.
    """

    _describes_all_rows = True

    def __class_getitem__(cls, kind: object) -> type[Self]:
        """`MetaData[str]` is for annotations."""
        return cls


class UnbatchedTensor(Constant):
    """A tensor with no batch dims, which all rows share, such as a lookup table.

    >>> t = tdfunc.freeze({"x": torch.ones(3), "table": tdfunc.UnbatchedTensor(torch.arange(2.0))}, [3])
    >>> (t[0] + 1).double()["table"]
    tensor([1., 2.], dtype=torch.float64)

    Conversions, arithmetic and `tdfunc.map` apply to it. Everything else treats it as a constant.

    Args:
        data: The tensor, which `tree[key]` gives back.
        batch_size: As for `NonTensorData`.
    """

    def __init__(self, data: "Tensor | UnbatchedTensor", batch_size: BatchSize | None = None) -> None:
        super().__init__(data, batch_size)
        if not isinstance(self._value, Tensor):
            raise TypeError(f"UnbatchedTensor takes a tensor, not a {type(self._value).__name__}. Use NonTensorData.")

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Self:
        return self

    def _split(self, fn: SplitFn, old: Shape, news: Sequence[Shape], rename: Rename = None) -> Sequence[Any]:
        return [self] * len(news)

    def _map(self, fn: LeafFn) -> Self:
        return type(self)(fn(self._value))

    def __repr__(self) -> str:
        return f"UnbatchedTensor({str(self._value.dtype).removeprefix('torch.')}{list(self._value.shape)})"
