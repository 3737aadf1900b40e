"""Python numbers, alone or in lists, on their way into tensors."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.contents import data_in, fields_of, is_record
from tdfunc.core.node import Node
from tdfunc.keys import check_depth
from tdfunc.leaves.constant import Constant


def _first_item(values: Any) -> Any:
    """The first item of nested lists, or the first empty list."""
    depth = 0
    while isinstance(values, (list, tuple, range)) and len(values):
        values, depth = values[0], depth + 1
        check_depth(depth)
    return values


def starts_with(values: Any, kinds: tuple[type, ...]) -> bool:
    """Whether the first item of nested lists is of one of these kinds."""
    return isinstance(_first_item(values), kinds)


def _flattened(values: Any, depth: int = 0) -> list[Any]:
    check_depth(depth)
    if not isinstance(values, (list, tuple, range)):
        return [values]
    return [number for item in values for number in _flattened(item, depth + 1)]


def mixes_numbers_and_tensors(values: Any) -> bool:
    """Whether nested lists have both numbers and 0-d tensors or arrays, and nothing else."""
    items = _flattened(values)
    others = [item for item in items if not isinstance(item, (int, float, complex))]
    return len(others) < len(items) and all(
        [isinstance(item, (Tensor, np.ndarray)) and not item.ndim for item in others]
    )


def _has_shape(values: Any, shape: tuple[int, ...]) -> bool:
    if not shape or not isinstance(values, (list, tuple, range)):
        return False
    return len(values) == shape[0] and all([_has_shape(item, shape[1:]) for item in values])


def _stacked(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(values, (list, tuple, range)):
        return torch.stack([_stacked(item, dtype, device) for item in values])
    if isinstance(values, Tensor):
        return values.reshape(()).to(device, dtype)
    return torch.tensor(values, dtype=dtype, device=device).reshape(())


def from_numbers(
    values: Any, dtype: torch.dtype | None = None, device: str | None = None, data: list[Any] | None = None
) -> Tensor | None:
    """A number or nested lists of numbers as a tensor, or `None` if they are uneven or hold anything else.

    One-element tensors among the numbers keep their gradients, and count towards the dtype and the device. A caller
    that has `data_in(values)` passes it as `data`, to save a second pass.
    """
    first = _first_item(values)
    if not isinstance(first, (numbers.Number, np.bool_, np.ndarray, Tensor, list, tuple, range)):
        return None
    if hasattr(first, "name") and not isinstance(first, Tensor):  # an enum
        return None
    try:
        tensors = [item for item in (data_in(values) if data is None else data) if isinstance(item, Tensor)]
        if not tensors:
            tensor = torch.tensor(values, dtype=dtype, device=device)
            # torch takes the shape from the first row, and checks the others only if that one has elements.
            return tensor if tensor.numel() or _has_shape(values, tuple(tensor.shape)) else None
        if dtype is None:
            dtypes = [x.dtype if isinstance(x, Tensor) else torch.tensor(x).dtype for x in _flattened(values)]
            dtype = functools.reduce(torch.promote_types, dtypes)
        return _stacked(values, dtype, tensors[0].device)
    except (ValueError, TypeError, RuntimeError):
        return None


def is_plain_number(value: object) -> bool:
    """Whether `value` is a Python number, and not a member of an enum."""
    return isinstance(value, (int, float, complex)) and not hasattr(value, "name")


def category(dtype: torch.dtype) -> int:
    """0 for bool, then integers, floats and complex numbers: the order of `torch.can_cast`, which does not compile."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def numbers_for(value: Any, dtype: torch.dtype, cast: bool = True) -> Any:
    """Python numbers as a CPU tensor for a leaf of this dtype, with no rounding on the way. Other values pass.

    Args:
        value: A number, nested lists of numbers, or anything else.
        dtype: The dtype of the leaf.
        cast: Give that dtype, as `leaf[...] = value` would. Otherwise give the widest dtype of the numbers' own kind.
    """
    if is_plain_number(value) and cast:
        return torch.tensor(value, dtype=dtype, device="cpu")  # raises if the number is out of range
    if not (is_plain_number(value) or isinstance(value, (list, tuple, range))):
        return value
    if starts_with(value, (Tensor, np.ndarray)) and not mixes_numbers_and_tensors(value):
        return value
    tensor = from_numbers(value, dtype if cast else None, "cpu")
    if tensor is None and cast and from_numbers(value) is not None:
        raise ValueError(f"some of these numbers do not fit the leaf's dtype, {dtype}. Convert the leaf first.")
    if tensor is not None and not cast and category(tensor.dtype) > 1:
        tensor = from_numbers(value, torch.complex128 if tensor.is_complex() else torch.float64, "cpu")
    return value if tensor is None else tensor


def exact_numbers(value: Any) -> Any:
    """Prepare nested containers for `freeze`, so that each Python number in them can be read back exactly.

    Floats that the default dtype would round become doubles, and integers that fit no int64 become constants.
    """
    if is_plain_number(value) or (isinstance(value, (list, tuple)) and not data_in(value)):
        tensor = from_numbers(value, device="cpu")
        if tensor is None:
            return Constant(value) if is_plain_number(value) else value
        if category(tensor.dtype) < 2 or tensor.tolist() == value:
            return value
        wide = numbers_for(value, tensor.dtype, cast=False)
        pairs = zip(_flattened(value), wide.flatten().tolist(), strict=True)
        if any(isinstance(given, int) and given != held for given, held in pairs):
            return Constant(value)
        return value if torch.allclose(tensor.to(wide.dtype), wide, rtol=0, atol=0, equal_nan=True) else wide
    if isinstance(value, Mapping) and not isinstance(value, Node):
        return {key: exact_numbers(part) for key, part in value.items()}
    if is_record(value) and not isinstance(value, Node):
        return exact_numbers(dict(fields_of(value)))
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)([exact_numbers(item) for item in value])
    return value


def with_common_dtype(entries: Sequence[Any]) -> list[Any]:
    """Give empty tensors of the default dtype that of the others. An empty list is a float tensor only by default."""
    dtypes = [entry.dtype for entry in entries if isinstance(entry, Tensor) and entry.numel()]
    if not dtypes:
        return list(entries)
    default = torch.get_default_dtype()
    return [
        entry.to(dtypes[0]) if isinstance(entry, Tensor) and entry.dtype == default and not entry.numel() else entry
        for entry in entries
    ]


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if device.type == "mps" else torch.float64


def wide_enough(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors in one dtype that holds the values of each, on one device, ready for `torch.cat`."""
    dtypes = [x.dtype for x in tensors]
    device = ([x.device for x in tensors if not x.is_cpu] or [tensors[0].device])[0]
    if all([dtype == dtypes[0] for dtype in dtypes]):
        return list(tensors) if device.type == "cpu" else [x.to(device) for x in tensors]
    inexact = any([category(dtype) > 1 for dtype in dtypes])
    widest = widest_float(device)
    common = torch.bool
    for dtype in dtypes:
        if category(dtype) == 1 and dtype.itemsize > 1:
            dtype = (torch.float32 if dtype.itemsize == 2 else widest) if inexact else torch.int64
        common = torch.promote_types(common, dtype)
    return [x.to(device, common) for x in tensors]
