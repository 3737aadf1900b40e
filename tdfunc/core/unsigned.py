"""Moving the elements of dtypes for which torch lacks kernels, such as uint16 and float8, as signed integers."""

from collections.abc import Callable

import torch
from torch import Tensor

_SIGNED = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.int8,
    torch.float8_e5m2: torch.int8,
}


def signed(x: Tensor) -> Tensor:
    """The same memory in a dtype that every indexing kernel takes. Most tensors pass as they are."""
    return x.view(_SIGNED[x.dtype]) if isinstance(x, Tensor) and x.dtype in _SIGNED and not x.requires_grad else x


def as_bits(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Let `fn`, which only moves elements around, work on every dtype."""

    def moved(x: Tensor) -> Tensor:
        bits = signed(x)
        return fn(x) if bits is x else fn(bits).view(x.dtype)

    return moved
