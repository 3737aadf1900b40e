"""Plain operations for those of torch's kernels whose gradients cannot be differentiated again, or wrongly so.

The gradients of weight norm, and under vmap those of layer, batch and instance norm, take their statistics for
constants. The kernels of the latter still run, to check arguments and update running statistics.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.tracing.stand_in_table import Function, look_inside, stand_in


class _Local(threading.local):
    #: Whether ordinary autograd follows some of the tensors that the running module will use.
    is_recorded = False


_local = _Local()


def is_recorded(x: Tensor) -> bool:
    """Whether ordinary autograd follows `x`, outside all transforms."""
    return torch.compiler.is_compiling() or torch.func.debug_unwrap(x).requires_grad


@contextlib.contextmanager
def recorded_by_autograd() -> Iterator[None]:
    """A block whose gradients may be differentiated by `.backward()`, even where a function's arguments hide that."""
    before, _local.is_recorded = _local.is_recorded, True
    try:
        yield
    finally:
        _local.is_recorded = before


def differentiated() -> bool:
    """Under a transform that differentiates, in either mode."""
    return _torch.derivative_levels() > 0


def may_be_second_order(arguments: Iterable[object]) -> bool:
    """Whether the derivative that a transform takes of a call may be differentiated again."""
    if (levels := _torch.derivative_levels()) != 1:
        return levels > 1
    return any([isinstance(x, Tensor) and is_recorded(x) for x in arguments]) or _local.is_recorded


def _for_second_derivatives(*functions: Function) -> Callable[[Function], Function]:
    """`stand_in`, for the calls of which `may_be_second_order` holds."""

    def add(plain: Function) -> Function:
        @stand_in(*functions, when=differentiated)
        def choose(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if may_be_second_order([*args, *kwargs.values()]):
                return plain(original, *args, **kwargs)
            return original(*args, **kwargs)

        return plain

    return add


def _standardize(x: Tensor, dims: Sequence[int], weight: Any, bias: Any, eps: float, like: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    var, mean = torch.var_mean(x, list(dims), correction=0, keepdim=True)
    x = (x - mean) * (var + eps).rsqrt()
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(like.dtype)


@_for_second_derivatives(torch.layer_norm)
def _layer_norm(
    original: Function, input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    like = original(input.detach(), shape, weight, bias, eps)
    return _standardize(input, range(-1 if isinstance(shape, int) else -len(shape), 0), weight, bias, eps, like)


def _by_channel(first_dims: list[int], original: Function, input: Tensor, *args: Any) -> Tensor:
    """A norm over `first_dims` and the dims after the channels."""
    weight, bias, _, _, uses_own_statistics, _, eps, _ = args
    if not uses_own_statistics:
        return original(input, *args)
    like, shape = original(input.detach(), *args), [-1] + [1] * (input.ndim - 2)
    weight, bias = [None if x is None else x.reshape(shape) for x in (weight, bias)]
    return _standardize(input, [*first_dims, *range(2, input.ndim)], weight, bias, eps, like)


@_for_second_derivatives(torch.group_norm)
def _group_norm(
    original: Function, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    like = original(input.detach(), num_groups, weight, bias, eps)
    groups, shape = input.unflatten(1, (num_groups, -1)), [-1] + [1] * (input.ndim - 2)
    weight, bias = [None if x is None else x.reshape(num_groups, *shape) for x in (weight, bias)]
    return _standardize(groups, range(2, groups.ndim), weight, bias, eps, like).flatten(1, 2)


@stand_in(_torch.weight_norm, when=torch.is_grad_enabled)  # plain autograd may differentiate twice too
def _weight_norm(original: Function, direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [d for d in range(direction.ndim) if dim == -1 or d != dim % direction.ndim]  # -1 means all dims here
    norms = torch.linalg.vector_norm(direction, dim=others, keepdim=True) if others else direction.abs()
    weight = direction * (length / norms)
    if _torch.is_transformed():
        return weight
    exact = original(direction.detach(), length.detach(), dim)  # the module's own values, to the last bit
    return exact + (weight - weight.detach()).to(exact.dtype)


def _activation(formula: Callable[[Tensor], Tensor], _: Function, input: Tensor, inplace: bool = False) -> Tensor:
    return input.copy_(formula(input.clone())) if inplace else formula(input)


_for_second_derivatives(torch.batch_norm)(functools.partial(_by_channel, [0]))
_for_second_derivatives(torch.instance_norm)(functools.partial(_by_channel, []))
_for_second_derivatives(functional.hardsigmoid)(functools.partial(_activation, lambda x: functional.relu6(x + 3) / 6))
_for_second_derivatives(functional.silu)(functools.partial(_activation, lambda x: x * x.sigmoid()))
_for_second_derivatives(functional.mish)(functools.partial(_activation, lambda x: x * functional.softplus(x).tanh()))
look_inside(functional.layer_norm, functional.group_norm, when=differentiated)
look_inside(functional.batch_norm, functional.instance_norm, when=differentiated)
