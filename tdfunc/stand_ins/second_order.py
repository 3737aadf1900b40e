"""Plain operations for those of torch's kernels whose gradients cannot be differentiated again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.stand_ins.table import StandIns

# Attention in plain operations, for where torch's fused kernels hide their dropout or lack a derivative.


def plain_attention(
    dropout: Callable[[Tensor, float], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` of the other arguments, with `dropout(weights, dropout_p)` as its dropout."""
    if enable_gqa:
        key, value = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)]
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(), -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    attends = (scores != -math.inf).any(-1, keepdim=True)  # torch gives zeros for a query that is masked entirely
    weights = scores.where(attends, 0).softmax(-1) * attends
    return dropout(weights, dropout_p).to(value.dtype) @ value


# Plain operations for those of torch's kernels whose gradients cannot be differentiated again, or wrongly so. The
# gradients of weight norm, and under vmap those of layer, batch and instance norm, take their statistics for
# constants. The kernels of the latter three still run, to check arguments and update running statistics.


def _standardize(x: Tensor, dims: Sequence[int], weight: Any, bias: Any, eps: float, like: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    var, mean = torch.var_mean(x, list(dims), correction=0, keepdim=True)
    x = (x - mean) * (var + eps).rsqrt()
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(like.dtype)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    like = torch.layer_norm(input.detach(), normalized_shape, weight, bias, eps)
    return _standardize(input, range(-len(normalized_shape), 0), weight, bias, eps, like)


def _by_channel(kernel: Callable[..., Tensor], first: list[int], switch: str) -> Callable[..., Tensor]:
    """A stand-in for a norm over the dims `first` and those after the channels, when its argument `switch` is on."""

    def norm(input: Tensor, running_mean: Any = None, running_var: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(("weight", "bias", switch, "momentum", "eps"), args, strict=False)) | kwargs
        if not given.get(switch, not first):
            return kernel(input, running_mean, running_var, **given)
        like = kernel(input.detach(), running_mean, running_var, **given)
        shape, affine = [-1] + [1] * (input.ndim - 2), (given.get("weight"), given.get("bias"))
        weight, bias = [None if x is None else x.reshape(shape) for x in affine]
        return _standardize(input, [*first, *range(2, input.ndim)], weight, bias, given.get("eps", 1e-5), like)

    return norm


def _group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    like = functional.group_norm(input.detach(), num_groups, weight, bias, eps)
    groups, shape = input.unflatten(1, (num_groups, -1)), [-1] + [1] * (input.ndim - 2)
    weight, bias = [None if x is None else x.reshape(num_groups, *shape) for x in (weight, bias)]
    return _standardize(groups, range(2, groups.ndim), weight, bias, eps, like).flatten(1, 2)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [d for d in range(direction.ndim) if dim == -1 or d != dim % direction.ndim]  # -1 means all dims here
    norms = torch.linalg.vector_norm(direction, dim=others, keepdim=True) if others else direction.abs()
    weight = direction * (length / norms)
    if _torch.is_transformed():
        return weight
    exact = _torch.weight_norm(direction.detach(), length.detach(), dim)  # the module's own values, to the last bit
    return exact + (weight - weight.detach()).to(exact.dtype)


def _activation(formula: Callable[[Tensor], Tensor], input: Tensor, inplace: bool = False) -> Tensor:
    return input.copy_(formula(input.clone())) if inplace else formula(input)


WEIGHT_NORM: StandIns = {_torch.weight_norm: _weight_norm}
SECOND_ORDER: StandIns = {
    torch.layer_norm: _layer_norm,
    functional.layer_norm: _layer_norm,
    functional.batch_norm: _by_channel(functional.batch_norm, [0], "training"),
    functional.instance_norm: _by_channel(functional.instance_norm, [], "use_input_stats"),
    functional.group_norm: _group_norm,
    **WEIGHT_NORM,
    functional.scaled_dot_product_attention: functools.partial(plain_attention, functional.dropout),
    functional.hardsigmoid: functools.partial(_activation, lambda x: functional.relu6(x + 3) / 6),
    functional.silu: functools.partial(_activation, lambda x: x * x.sigmoid()),
    functional.mish: functools.partial(_activation, lambda x: x * functional.softplus(x).tanh()),
}
