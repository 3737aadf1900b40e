"""Columns: one Python value for each row."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tdfunc._torch import is_vmapped
from tdfunc.errors import MismatchError
from tdfunc.leaves.coded import Coded, Table, ids_held
from tdfunc.leaves.constant import Constant, equal_value
from tdfunc.leaves.entry import LeafFn, Rename, Viewing, kept_for_spawn, to_list
from tdfunc.leaves.entry import unwrap as unwrap
from tdfunc.leaves.segments import is_untracked
from tdfunc.typing import Shape

#: From this many rows on, a join avoids a Python call for each row.
_LONG = 256


class Column(Coded):
    """One Python value for each row. It is exported under tensordict's name, `NonTensorStack`.

    `tdfunc.column` builds one. It indexes and iterates like a list of its plain values, and compares with a list or
    another column as a whole. Compared with a single value, it gives a mask of the rows.

    Args:
        values: The value of each row.
    """

    _is_python_value = True
    #: Whether rows come out wrapped in `NonTensorData`, as they do from tensordict's `get`.
    _wraps = False

    def __init__(self, *values: object) -> None:
        built = self.from_list(values, nested=False)
        self._bind(built._codes, built._table)

    @classmethod
    def from_list(cls, values: Sequence[Any], *, nested: bool = True) -> Self:
        """Build a column from a list.

        Args:
            values: The value of each row.
            nested: Make further dims of lists that have one length, unless they are wrapped in `NonTensorData`.

        Returns:
            A column with one dim for each level of lists.
        """
        shape, values = [len(values)], list(values)
        inner = (list, Column) if nested else Column
        while values and all(isinstance(v, inner) and len(v) == len(values[0]) > 0 for v in values):
            shape.append(len(values[0]))
            values = [value for row in values for value in row]
        return cls._from_flat(values, tuple(shape))

    @classmethod
    def _from_flat(cls, values: Sequence[Any], shape: Shape) -> Self:
        plain = [value.data if isinstance(value, Constant) else value for value in values]
        return cls._of(torch.arange(len(plain), device="cpu").reshape(shape), Table.of(plain))

    @classmethod
    def _filled(cls, value: Any, shape: Shape) -> Self:
        return cls._of(torch.zeros(shape, dtype=torch.int64, device="cpu"), Table.of([value]))

    @property
    def shape(self) -> torch.Size:
        """The same as `batch_size`."""
        return self._codes.shape

    def _map(self, fn: LeafFn) -> Self:
        # The codes are copied, or a write into the result would change the source's column but not its tensors.
        return self._move(fn if isinstance(fn, Viewing) else torch.clone, (), ())

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Self:
        with ids_held():  # until the new leaf is bound, nothing else keeps the ids that it copied
            return self._with(fn(self._codes))

    def _join(self, parts: Sequence[Coded], fn: Callable[[Sequence[Tensor]], Tensor]) -> Self:
        """Neither a few new rows nor a long `cat` decodes the strings that are there."""
        sizes = [part._codes.numel() for part in parts]
        largest = parts[sizes.index(max(sizes))]._table
        others = sum([size for part, size in zip(parts, sizes, strict=True) if part._table is not largest])
        with ids_held():
            if not others or max(sizes) < _LONG or not all([is_untracked(part._codes) for part in parts]):
                return super()._join(parts, fn)
            if 8 * (others + len(largest.objects)) < largest.fixed <= 2 * max(sizes):
                return self._with(*_extend_table(largest, parts, fn))
            used, codes = zip(*[_renumbered(part) for part in parts], strict=True)
            firsts = itertools.accumulate(map(len, used), initial=0)
            joined = fn([local + first for local, first in zip(codes, firsts, strict=False)])
            return self._with(joined, Table.merged([part._table for part in parts], used))

    def _tensors(self) -> list[Tensor]:
        return []

    def _unwrapped(self) -> Any:
        return self if self.shape or is_vmapped(self._codes) else self.tolist()

    def _flat(self) -> list[Any]:
        with ids_held():
            return self._table.get(to_list(self._readable().flatten()))

    def tolist(self) -> Any:
        """Read the whole column.

        Returns:
            The values, in lists nested as deep as the column has dims.
        """
        return to_nested_lists(self._flat(), tuple(self.shape))

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))] if self._wraps else self.tolist())

    def __getitem__(self, index: Any) -> Any:
        part = self._move(lambda codes: codes[index], (), ())
        if self._wraps:
            return part._wrapped()
        return part if part.shape else part.tolist()

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._read_only:
            raise RuntimeError(f"this column is read-only, since {self._read_only}.")
        shape = tuple(self._codes[index].shape)
        rows = column(value, shape) if shape and isinstance(value, (list, Column)) else Column._from_flat([value], ())
        self._codes[index] = self._import(rows)

    def _wrapped(self) -> Any:
        """This leaf as tensordict's `get` gives it: its rows, or its only row, are `NonTensorData`."""
        if not self.shape and not is_vmapped(self._codes):
            cell = Constant(self.tolist())
            cell._cell = True
            return cell
        wrapper = self._with(self._codes)
        wrapper._wraps = True
        return wrapper

    def __eq__(self, other: object) -> Any:
        if isinstance(other, (list, Column)) or not self.shape:
            return equal_value(self.tolist(), other.tolist() if isinstance(other, Column) else unwrap(other))
        return self._mask(map(equal_value, self._flat(), itertools.repeat(unwrap(other))))

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, Tensor) else not equal

    def __bool__(self) -> bool:
        return bool(len(self) if self.shape else self.tolist())

    def _matches(self, other: "Column") -> Tensor:
        """Which rows hold the same value in both columns."""
        return self._mask(map(equal_value, self._flat(), other._flat()))

    def _mask(self, flags: Iterable[bool]) -> Tensor:
        return torch.tensor(list(flags), dtype=torch.bool, device="cpu").reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_column, kept_for_spawn(self._used())

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.tolist())

    def __repr__(self) -> str:
        return f"NonTensorStack(batch_size={list(self.shape)})"


def _renumbered(leaf: Coded) -> tuple[Tensor, Tensor]:
    """Ascending ids that cover those in use, and the column's codes as positions among them."""
    if not leaf._table.objects and len(leaf._table) <= 2 * leaf._codes.numel():  # copying all is quicker than choosing
        return torch.arange(len(leaf._table), device="cpu"), leaf._codes
    if len(leaf._table) > 8 * leaf._codes.numel():
        return leaf._codes.unique(return_inverse=True)
    is_used = torch.zeros(len(leaf._table), dtype=torch.bool, device="cpu")
    is_used[leaf._codes] = True
    return is_used.nonzero().flatten(), (is_used.cumsum(0) - 1)[leaf._codes]


def _extend_table(
    table: Table, parts: Sequence[Coded], fn: Callable[[Sequence[Tensor]], Tensor]
) -> tuple[Tensor, Table]:
    """The joined codes, and `table` with the values of the parts that use another one added."""
    added: list[Any] = []
    codes = []
    for part in parts:
        if part._table is table:
            codes.append(part._codes)
        else:
            used, local = part._used()
            codes.append(local + len(table) + len(added))
            added += used
    return fn(codes), table.extended(added)


def restore_column(values: list[Any], codes: Tensor) -> Column:
    """Pickles name this function, so its place and arguments are fixed."""
    return Column._of(codes.cpu(), Table.of(values))


def to_nested_lists(values: list[Any], shape: Shape) -> Any:
    """Cut a flat list into nested lists of this shape."""
    if len(shape) < 2:
        return values if shape else values[0]
    step = len(values) // max(shape[0], 1)
    return [to_nested_lists(values[i * step : (i + 1) * step], shape[1:]) for i in range(shape[0])]


def from_nested_lists(values: Any, shape: Shape) -> list[Any] | None:
    """The inverse of `to_nested_lists`, or `None` if the lists do not have this shape."""
    flat = [values]
    for size in shape:
        if not all(isinstance(row, (list, tuple)) and len(row) == size for row in flat):
            return None
        flat = [value for row in flat for value in row]
    return flat


def _times(array: np.ndarray) -> np.ndarray:
    """Times as objects. `tolist` makes integers of nanoseconds, so those stay NumPy's unless microseconds hold them."""
    if np.datetime_data(array.dtype)[0] not in ("ns", "ps", "fs", "as"):
        return array
    micro = array.astype(f"{array.dtype.kind}8[us]")
    if np.array_equal(micro, array, equal_nan=True):
        return micro
    return np.fromiter(array.flat, object).reshape(array.shape)


def column(values: Iterable[Any], batch_size: Sequence[int] | None = None) -> Column:
    """A leaf with one Python value for each row, which follows its rows through every batch operation.

    >>> t = tdfunc.freeze({"word": tdfunc.column(["a", "b", "c"])}, [3])
    >>> t[1]["word"], t.flip(0)["word"].tolist()
    ('b', ['c', 'b', 'a'])

    Args:
        values: The rows' values. A NumPy array gives its own shape.
        batch_size: For several batch dims, the shape of the nested lists in `values`.

    Returns:
        A `NonTensorStack`, to be stored in a tree.
    """
    if isinstance(values, (str, bytes)):
        raise TypeError("column takes one value for each row. To give all rows one string, store the string itself.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = _times(values)
    if isinstance(values, np.ndarray) and batch_size is None:
        return Column._from_flat(values.ravel().tolist(), values.shape)
    rows = values.tolist() if isinstance(values, np.ndarray) else list(values)
    shape = (len(rows),) if batch_size is None else tuple(map(operator.index, batch_size))
    flat = from_nested_lists(rows, shape)
    if flat is None:
        raise MismatchError(f"column: the values are not lists nested in the shape {list(shape)}.")
    return Column._from_flat(flat, shape)


def as_rows(values: list[Any], batch: Shape) -> Column | None:
    """A list as a column, if it is as long as the first batch dim. It is shared along dims that it is not nested in."""
    for n in range(len(batch), 0, -1):
        if (flat := from_nested_lists(values, batch[:n])) is not None:
            rows = Column._from_flat(flat, batch[:n] + (1,) * (len(batch) - n))
            return rows._with(rows._codes.expand(batch).clone())
    return None


def as_column(leaf: "Column | Constant", shape: Shape) -> Column:
    """A column as it is, or a constant spread over `shape`."""
    return leaf if isinstance(leaf, Column) else Column._filled(leaf.data, shape)


def _joined(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`torch.stack` and `torch.cat` of bare constants and columns, which collate functions use."""
    if func not in (torch.stack, torch.cat) or not all(isinstance(leaf, (Constant, Column)) for leaf in args[0]):
        return NotImplemented
    parts = [as_column(leaf, tuple(leaf.shape)) for leaf in args[0]]
    return parts[0]._join(parts, lambda codes: func(codes, *args[1:], **(kwargs or {})))._wrapped()


Constant.__torch_function__ = Column.__torch_function__ = classmethod(_joined)  # type: ignore[attr-defined]
