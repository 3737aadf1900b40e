"""Normalization in plain operations. vmap's rules for the gradients of torch's kernels take the statistics for
constants, so their own gradients are wrong. The kernel still runs, to check arguments and update running statistics.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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


#: The stand-in for each of torch's functions.
NORMS: dict[Any, Callable[..., Any]] = {
    torch.layer_norm: _layer_norm,
    functional.layer_norm: _layer_norm,
    functional.batch_norm: _by_channel(functional.batch_norm, [0], "training"),
    functional.instance_norm: _by_channel(functional.instance_norm, [], "use_input_stats"),
}
