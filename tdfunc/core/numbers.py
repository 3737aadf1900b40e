"""Python numbers, alone or in lists, on their way into tensors."""

import functools
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.contents import data_in
from tdfunc.keys import check_depth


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


def _flattened(values: Any) -> list[Any]:
    if not isinstance(values, (list, tuple, range)):
        return [values]
    return [number for item in values for number in _flattened(item)]


def _stacked(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(values, (list, tuple, range)):
        return torch.stack([_stacked(item, dtype, device) for item in values])
    if isinstance(values, Tensor):
        return values.reshape(()).to(device, dtype)
    return torch.tensor(values, dtype=dtype, device=device).reshape(())


def from_numbers(values: Any) -> Tensor | None:
    """Nested lists of numbers as a tensor, or `None` if they are uneven or hold anything else.

    One-element tensors among the numbers keep their gradients, and count towards the dtype and the device.
    """
    first = _first_item(values)
    if not isinstance(first, (numbers.Number, np.bool_, Tensor, list, tuple, range)):
        return None
    if hasattr(first, "name") and not isinstance(first, Tensor):  # an enum
        return None
    try:
        tensors = [item for item in data_in(values) if isinstance(item, Tensor)]
        if not tensors:
            return torch.tensor(values)
        dtypes = [x.dtype if isinstance(x, Tensor) else torch.tensor(x).dtype for x in _flattened(values)]
        return _stacked(values, functools.reduce(torch.promote_types, dtypes), tensors[0].device)
    except (ValueError, TypeError, RuntimeError):
        return None
