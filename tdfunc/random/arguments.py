"""Checking the arguments of the samplers."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.numbers import widest_float
from tdfunc.tracing import effects
from tdfunc.tree.pytrees import describe
from tdfunc.typing import Device, Shape

#: One size, or a size for each dim.
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_KEY_DTYPES = (torch.int64, torch.int32, torch.uint32, torch.uint64)
_FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def as_key(key: object) -> Tensor:
    """A key or a batch of keys, in int64."""
    if not isinstance(key, Tensor) or key.dtype not in _KEY_DTYPES or not key.ndim or key.shape[-1] != 2:
        error = ValueError if isinstance(key, Tensor) and key.dtype in _KEY_DTYPES else TypeError
        raise error(
            f"a key is a tensor of 32- or 64-bit integers whose last dim is 2, not {describe(key)}. "
            "Make one with tdfunc.random.key(seed)."
        )
    return key if key.dtype is torch.int64 else key.long()


def as_single_key(key: object, verb: str) -> Tensor:
    """One key, in int64."""
    key = as_key(key)
    if key.ndim > 1:
        raise ValueError(
            f"{verb} takes one key here, not a batch of {list(key.shape[:-1])}. Map over the keys with tdfunc.vmap."
        )
    return key


def as_shape(shape: Any, name: str = "shape") -> Shape:
    """A tuple of sizes."""
    try:
        sizes = tuple([_as_size(n) for n in (shape if isinstance(shape, (tuple, list)) else [shape])])
    except TypeError:
        raise TypeError(f"{name} is a whole number or a tuple of them, not {shape!r}.") from None
    if any([n < 0 for n in sizes]):
        raise ValueError(f"{name} cannot have a negative size, as {list(sizes)} has.")
    return sizes


def _as_size(size: Any) -> Any:
    if isinstance(size, (bool, Tensor)) and (isinstance(size, bool) or size.ndim):
        raise TypeError
    return size if isinstance(size, (int, torch.SymInt)) else operator.index(size)


def as_float_dtype(dtype: object) -> torch.dtype:
    """A dtype that can be drawn. `None` is torch's default."""
    if dtype is None:
        return torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype) or dtype not in _FLOAT_DTYPES:
        raise TypeError(f"dtype is one of {list(_FLOAT_DTYPES)}, not {dtype!r}. Draw in one of those, and convert.")
    return dtype


def as_real(value: object, name: str, dtype: torch.dtype, key: Tensor) -> Tensor:
    """A distribution's parameter as a tensor of `dtype` on the device of `key`."""
    if isinstance(value, np.ndarray):
        value = torch.tensor(value, device=key.device)
    if isinstance(value, Tensor) and not value.is_complex():
        return value.to(key.device, dtype)
    if isinstance(value, numbers.Real):
        return torch.full((), float(value), dtype=widest_float(key.device), device=key.device).to(dtype)
    raise TypeError(f"{name} is a real number or tensor, not {describe(value)}. Convert it with torch.as_tensor.")


def as_int64(value: object, name: str, device: Device | None) -> Tensor:
    """An integer or a tensor of them, in int64. An int from 2**63 on keeps its 64 bits, and so turns negative."""
    if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool):
        return value.to(device=device, dtype=torch.int64)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is an int or an integer tensor, not {describe(value)}.")
    number = int(value)
    require(-(2**63) <= number < 2**64, f"{name} must fit in 64 bits, and {number} does not.")
    return torch.full((), number - 2**64 if number >= 2**63 else number, dtype=torch.int64, device=device)


def result_shape(key: Tensor, shape: ShapeLike | None, verb: str, **parameters: Tensor) -> Shape:
    """`shape`, to which all parameters must broadcast. `None` is the smallest such shape."""
    shapes = {name: list(x.shape) for name, x in parameters.items() if x.ndim}
    wanted = () if shape is None else as_shape(shape)
    if not shapes:
        return wanted
    as_single_key(key, verb)  # a user could mean a row for each key, or all rows for each
    try:
        whole = tuple(torch.broadcast_shapes(wanted, *shapes.values()))
    except RuntimeError:
        whole = None
    if whole is None or (shape is not None and whole != wanted):
        target = "each other" if shape is None else f"the shape {list(wanted)}"
        raise ValueError(f"{verb}: the shapes {shapes} do not broadcast to {target}. Give a shape that they all fit.")
    return whole


def require(holds: bool | Tensor, message: str) -> None:
    """Raise a `ValueError` unless a condition holds everywhere."""
    if isinstance(holds, Tensor):
        effects.require(holds, ValueError, message)
    elif not holds:
        raise ValueError(message)
