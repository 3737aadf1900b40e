"""Conversions, copies, and new trees that are like an existing one."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.batch import as_device, as_sizes, relabel
from tdfunc.core.crossing import Copier
from tdfunc.core.node import Node
from tdfunc.core.padding import to_padded
from tdfunc.core.pairwise import map_rebatched
from tdfunc.core.rows import filler
from tdfunc.core.tables import to_arrow, to_pandas
from tdfunc.core.traverse import by_key, divide, with_entries
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column
from tdfunc.leaves.entry import Viewing, unwrap
from tdfunc.leaves.ragged import Ragged
from tdfunc.tree.shapes import Sizes
from tdfunc.typing import Device

T = TypeVar("T")


def _cast(dtype: torch.dtype) -> Callable[[T], T]:
    def method(self: Any) -> Any:
        return self.to(dtype)

    method.__doc__ = f"Convert every tensor.\n\nReturns:\n    A tree whose tensors have the dtype `{dtype}`."
    return method


def _to_numpy(entry: Any) -> Any:
    if isinstance(entry, Node):
        return entry._container({key: _to_numpy(value) for key, value in entry._data.items()})
    if isinstance(entry, Ragged):
        return _objects([_to_numpy(row) for row in entry._rows()], entry.batch_size)
    if isinstance(entry, Column) and entry.shape:
        return _objects(entry._flat(), entry.shape)
    if isinstance(entry, Tensor):
        return (
            _objects([_to_numpy(row) for row in entry.unbind()], (-1,)) if entry.is_nested else entry.numpy(force=True)
        )
    return unwrap(entry)


def _objects(values: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values)).reshape(shape)


def _densified(leaf: Any, layout: torch.layout) -> Any:
    if isinstance(leaf, Node):
        return with_entries(leaf, by_key(leaf._data, lambda entry: _densified(entry, layout)))
    if not isinstance(leaf, Ragged):
        return leaf
    rows = leaf._rows()
    differ = all([isinstance(row, Tensor) for row in rows]) and len({row.shape for row in rows}) > 1
    if not differ or len(leaf.batch_size) != 1:
        return leaf._dense()
    if layout != torch.jagged:
        raise MismatchError(f"{leaf!r} has rows of different shapes. Pass layout=torch.jagged, or pad them.")
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


class TensorOptions(TypedDict, total=False):
    """The keywords of torch's `new_*` methods. By default each leaf keeps its dtype and device."""

    dtype: torch.dtype | None
    device: Device | None
    requires_grad: bool
    layout: torch.layout
    pin_memory: bool


class Converting(Node):
    """Conversions and copies. Each returns a tree of the same type, unless it says otherwise.

    In the `new_*` methods the size is the new batch size. Constants stay, columns hold `None`, and ragged rows are
    absent.
    """

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or convert every tensor.

        >>> tdfunc.freeze({"x": [1, 2]}).to("cpu", torch.float64)["x"]
        tensor([1., 2.], dtype=torch.float64)

        Args:
            args: A device, a dtype or a tensor, as for `Tensor.to`, or a tree whose device and dtype to take.
            kwargs: The keywords of `Tensor.to`.

        Returns:
            A tree of the same type, or this very tree if a move changes nothing. A device becomes its `device`.
        """
        if args and isinstance(args[0], Converting):
            return self.to(device=args[0]._device, dtype=args[0].dtype, **kwargs)  # type: ignore[attr-defined]
        target = args[0] if args else kwargs.get("device")
        target = target.device if isinstance(target, Tensor) else target
        device = self._device if target is None or isinstance(target, torch.dtype) else as_device(target)
        changed = []

        def convert(x: Tensor) -> Tensor:
            out = x.to(*args, **kwargs)
            if out is not x:
                changed.append(True)
            return out

        converted = self._map(convert)
        if device != self._device:
            return relabel(converted, None, device)
        casts = any([isinstance(arg, (torch.dtype, Tensor)) for arg in (*args, *kwargs.values())])
        return converted if changed or (casts and not self._frozen) else self

    def cast_floats(self, dtype: torch.dtype) -> Self:
        """Convert the floating-point tensors, as `Module.to` does, and leave integers and booleans alone.

        >>> tdfunc.freeze({"w": 0.5, "steps": 3}).cast_floats(torch.float16).to_dict()
        {'w': tensor(0.5000, dtype=torch.float16), 'steps': tensor(3)}

        Args:
            dtype: A floating-point dtype.

        Returns:
            A tree of the same type, in which tied tensors stay tied. Complex ones stay as they are.
        """
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"cast_floats takes a floating-point dtype, not {dtype!r}. For others, use to(dtype).")
        return self._map(Copier(lambda x: x.to(dtype) if x.is_floating_point() else x))

    def cpu(self) -> Self:
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: builtins.bool = False) -> Self:
        """The same as `to("cuda")`, or as `to(device)`."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def clone(self, recurse: builtins.bool = True) -> Self:
        """Copy the tree and its tensors.

        Args:
            recurse: With `False`, share the tensors, as `copy()` does.

        Returns:
            A tree that shares no tensor with this one.
        """
        return self._map(torch.clone) if recurse else self._copy()

    def copy(self) -> Self:
        """Copy the nesting.

        Returns:
            A tree with new nodes and the same tensors. It is not packed.
        """
        return self._copy()

    def __copy__(self) -> Self:
        return self._copy()

    def detach(self) -> Self:
        """The same data, outside autograd's graph."""
        return self._map(Viewing(lambda x: x.detach()))

    def contiguous(self) -> Self:
        """A tree whose tensors are contiguous. A packed tree is unpacked."""
        return self._copy()._map(lambda x: x.contiguous())

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, as a `DataLoader` with `pin_memory=True` makes it."""
        return self._map(lambda x: x.pin_memory())

    def numpy(self) -> dict[str, Any]:
        """Convert the tree for NumPy.

        Returns:
            Nested dicts of arrays, which share memory with CPU tensors. Columns and ragged rows give object arrays.
        """
        return _to_numpy(self)

    def to_padded_tensor(
        self, padding: builtins.float = 0.0, mask_key: NestedKey | None = None, side: Literal["left", "right"] = "right"
    ) -> Self:
        """A tree in which ragged rows, jagged tensors and lists of numbers are dense, padded to their longest row.

        >>> batch = tdfunc.freeze({"ids": [[7, 8], [9]]}, [2]).to_padded_tensor(0, mask_key="real", side="left")
        >>> batch["ids"].tolist(), batch["real", "ids"].tolist()
        ([[7, 8], [0, 9]], [[True, True], [False, True]])

        Args:
            padding: The value of the added elements.
            mask_key: Where to put a child with a mask of the real elements of each leaf. Dense leaves with feature dims
                get one too, since they may be rows whose lengths happen to agree.
            side: The end of each row at which to pad.

        Returns:
            A tree of the same type and batch size.
        """
        return to_padded(self, padding, mask_key, side)

    def densify(self, layout: torch.layout = torch.strided) -> Self:
        """Turn ragged rows into tensors, without padding.

        Args:
            layout: With `torch.jagged`, rows that differ in one dim become a jagged tensor. Otherwise they raise.

        Returns:
            A tree with no `Ragged` leaf. Rows that agree in shape are a dense tensor.
        """
        return _densified(self, layout)

    def to_arrow(self) -> Any:
        """This tree as an Arrow table, which shares contiguous CPU tensors. It needs the extra `arrow`.

        Returns:
            A `pyarrow.Table` with a row for each position of the first batch dim. Children are structs, ragged rows
            are lists, further dims are lists of fixed size, and a constant is repeated in every row.
        """
        return to_arrow(self)

    def to_pandas(self, *, separator: str | None = None) -> Any:
        """A copy in a pandas frame, whose columns have the dtypes that they came with. It needs the extra `pandas`.

        Args:
            separator: Give each leaf a column, named by its keys joined with this. By default a child is one column.

        Returns:
            A `DataFrame` with a row for each position of the first batch dim.
        """
        return to_pandas(self, separator)

    def _on(self, device: Device | None) -> Self:
        return self if device is None else relabel(self, None, as_device(device))

    def _filled(self, size: Sequence[Any], value: complex | None, options: TensorOptions) -> Self:
        return filler(self, self._batch, as_sizes(size), value, **options)._on(options.get("device"))

    def new_zeros(self, *size: Sizes, **options: Unpack[TensorOptions]) -> Self:
        """A tree of zeros with the same keys and feature shapes, and the batch size `size`.

        >>> tdfunc.freeze({"x": torch.ones(2, 5)}, [2]).new_zeros(3, 4)["x"].shape
        torch.Size([3, 4, 5])
        """
        return self._filled(size, 0, options)

    def new_ones(self, *size: Sizes, **options: Unpack[TensorOptions]) -> Self:
        """A tree of ones with the same keys and feature shapes, and the batch size `size`."""
        return self._filled(size, 1, options)

    def new_empty(self, *size: Sizes, **options: Unpack[TensorOptions]) -> Self:
        """A tree of uninitialised tensors with the same keys and feature shapes, and the batch size `size`."""
        return self._filled(size, None, options)

    def new_full(self, size: Sizes, fill_value: complex, **options: Unpack[TensorOptions]) -> Self:
        """A tree full of `fill_value`, with the same keys and feature shapes, and the batch size `size`."""
        return self._filled([size], fill_value, options)

    def new_tensor(self, data: object, **options: Unpack[TensorOptions]) -> Self:
        """Copy `data` into each leaf's dtype and device.

        Args:
            data: A tensor, an array or numbers, for every leaf; or a tree with the same keys, for each leaf its own.
            options: The keywords of `Tensor.new_tensor`.

        Returns:
            A tree whose batch size is the shape of `data`. It has no columns or ragged rows.
        """

        def copy(leaf: Tensor, source: Any = data) -> Tensor:
            if not isinstance(source, Tensor):
                return leaf.new_tensor(source, **options)  # type: ignore[misc]
            with torch.no_grad():
                blank = leaf.new_empty(source.shape, **options)
                return blank.copy_(source)

        trees: list[Any] = [
            divide(tree, lambda _, leaf: isinstance(leaf, Coded))[1] for tree in (self, data) if isinstance(tree, Node)
        ]
        batch = data._batch if isinstance(data, Node) else tuple(torch.as_tensor(data).shape)
        return map_rebatched(copy, trees, None, batch, False)._on(options.get("device"))

    def type(self, dst_type: torch.dtype) -> Self:
        """Convert every tensor, as `Tensor.type` does."""
        return self._map(lambda x: x.type(dst_type))

    float = _cast(torch.float32)
    double = _cast(torch.float64)
    half = _cast(torch.float16)
    bfloat16 = _cast(torch.bfloat16)
    int = _cast(torch.int32)
    long = _cast(torch.int64)
    bool = _cast(torch.bool)
    float16 = _cast(torch.float16)
    float32 = _cast(torch.float32)
    float64 = _cast(torch.float64)
    int8 = _cast(torch.int8)
    int16 = _cast(torch.int16)
    int32 = _cast(torch.int32)
    int64 = _cast(torch.int64)
    uint8 = _cast(torch.uint8)
    uint16 = _cast(torch.uint16)
    uint32 = _cast(torch.uint32)
    uint64 = _cast(torch.uint64)
    complex32 = _cast(torch.complex32)
    complex64 = _cast(torch.complex64)
    complex128 = _cast(torch.complex128)
