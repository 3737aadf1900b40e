"""Running code that was written for float32 in float64, for finite differences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DOUBLES = (torch.float64, torch.complex128)
_CASTS: dict[Any, Any] = {Tensor.float: Tensor.double, Tensor.half: Tensor.double, Tensor.bfloat16: Tensor.double}


def _dtype(value: object) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else value if isinstance(value, torch.dtype) else None


def _is_narrow(value: object) -> bool:
    dtype = _dtype(value)
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex) and dtype not in _DOUBLES


def _widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    if not _is_narrow(value):
        return value
    wide = torch.complex128 if getattr(value, "dtype", value).is_complex else torch.float64
    return value.to(wide) if isinstance(value, Tensor) else wide


def _doubles(values: Any) -> list[Tensor]:
    items = [item for value in values for item in (value if type(value) in (tuple, list) else [value])]
    return [item for item in items if isinstance(item, Tensor) and item.dtype in _DOUBLES]


class KeepDouble(TorchFunctionMode):
    """Whatever is computed from a float64 tensor is computed in float64. All else is left as it is.

    So a function may close over a module's float32 weights, and cast to float32 as a model's softmax does.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not (doubles := _doubles([*args, *kwargs.values()])) or func is Tensor.view:
            return func(*args, **kwargs)
        writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        if not _is_narrow(target := kwargs.get("out", args[0] if writes and args else None)):
            return _CASTS.get(func, func)(*_widened(args), **{key: _widened(x) for key, x in kwargs.items()})
        if torch.is_grad_enabled() and any([x.requires_grad for x in doubles]):
            raise TypeError(
                f"{name} writes into a tensor of {_dtype(target)}, which is too coarse for finite differences. "
                "Make that tensor from an argument, as x.new_zeros(shape) does."
            )
        return func(*args, **kwargs)
