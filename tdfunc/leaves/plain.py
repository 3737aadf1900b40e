"""Plain tensors: which may be read or copied behind torch's back, their bits, and the calls that write them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tdfunc._torch import is_intercepted, transform_level

_FLOAT8 = [x for x in vars(torch).values() if isinstance(x, torch.dtype) and x.is_floating_point and x.itemsize == 1]
#: The dtypes for which torch lacks indexing kernels, each with the signed integers of its width.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64} | dict.fromkeys(
    _FLOAT8, torch.int8
)


def is_plain_tensor(value: object) -> bool:
    """Whether `value` is a tensor that is just its elements: not sparse, nested or quantized, and of no subclass."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_nested and not value.is_quantized


def is_untracked(x: object) -> bool:
    """Whether `x` is an ordinary tensor that no gradient, transform or compiler follows."""
    if type(x) is not Tensor or torch.compiler.is_compiling() or transform_level() is not None:
        return False
    return not x.requires_grad and unpack_dual(x).tangent is None


def is_only_memory(x: Any) -> bool:
    """Whether there is nothing more to a tensor than the elements that it views."""
    return is_untracked(x) and is_plain_tensor(x) and not (x.is_meta or x.is_conj() or x.is_neg())


def is_readable(x: Tensor, anywhere: bool = False) -> bool:
    """Whether Python may look at these values: they are not traced, and unless `anywhere` need no wait for a device."""
    if type(x) is not Tensor or not (anywhere or x.is_cpu) or torch.compiler.is_compiling():
        return False
    return transform_level() is None and not is_intercepted()


def may_be_differentiated(tensor: torch.Tensor) -> bool:
    """Whether autograd, or a transform at any level, may differentiate `tensor`."""
    while not tensor.requires_grad:
        inner = tensor if torch.compiler.is_compiling() else torch.func.debug_unwrap(tensor, recurse=False)
        if inner is tensor:
            return False
        tensor = inner
    return True


def signed(x: Tensor) -> Tensor:
    """The same memory in a dtype that every indexing kernel takes. Most tensors pass as they are."""
    return x.view(_SIGNED[x.dtype]) if isinstance(x, Tensor) and x.dtype in _SIGNED and not x.requires_grad else x


def as_bits(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Let `fn`, which only moves elements around, work on every dtype."""

    def moved(x: Tensor) -> Tensor:
        bits = signed(x)
        return fn(x) if bits is x else fn(bits).view(x.dtype)

    return moved


# Seeing a write coming, from `__torch_function__`.

_KEEP_VALUES = frozenset({"requires_grad_", "share_memory_", "detach_", "squeeze_", "unsqueeze_", "transpose_", "t_"})
_OPERATORS = frozenset({"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"})


def written_by(func: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors whose values a call of one of torch's functions is about to change."""
    name = getattr(func, "__name__", "")
    is_in_place = name in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES)
    if is_in_place or kwargs.get("inplace"):
        target = args[0] if args else kwargs.get("tensor")
    else:
        target = kwargs.get("out")
    return [x for x in (target if isinstance(target, (list, tuple)) else [target]) if isinstance(x, Tensor)]
