"""What torch's own layers need in order to run well under `vmap` and `grad`. Only copies of modules are touched."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, linear, normalize
from torch.overrides import TorchFunctionMode

from tdfunc.core import private
from tdfunc.nn.recurrent import KERNELS

_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED = (nn.RNNBase, nn.RNNCellBase, *_ATTENTION, private.SpectralNorm)


def _normalize_into(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = normalize(*args, **kwargs)
    return result if out is None else out.copy_(result)


class _Unfused(TorchFunctionMode):
    """Reroutes what vmap has no rule for. Under any mode, attention avoids its fused kernels, which lack gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_in = _normalize_into if func is normalize else KERNELS.get(func, func)
        return stand_in(*args, **(kwargs or {}))


def _unfused(layer: Any, *args: Any, **kwargs: Any) -> Any:
    with _Unfused():
        return type(layer).forward(layer, *args, **kwargs)


def _batch_norm(layer: Any, input: Tensor) -> Tensor:
    """Rebinds the running statistics, since a transform may refuse to write into them."""
    own = layer.weight if layer.running_mean is None else layer.running_mean
    if own is not None and own.dtype == torch.float32 and input.dtype in (torch.float16, torch.bfloat16):
        return _batch_norm(layer, input.float()).to(input.dtype)  # as autocast needs; vmap's rule takes one dtype
    if not layer.training or not layer.track_running_stats or layer.running_mean is None:
        return private.BatchNorm.forward(layer, input)
    private.check_batch_norm_input(layer, input)
    mean, var = [input.detach().new_zeros(x.shape, dtype=x.dtype) for x in (layer.running_mean, layer.running_var)]
    output = batch_norm(input, mean, var, layer.weight, layer.bias, True, 1.0, layer.eps)
    count = layer.num_batches_tracked + 1
    rate = 1 / count.to(mean.dtype) if layer.momentum is None else layer.momentum
    layer.__dict__[private.BUFFERS].update(
        running_mean=layer.running_mean * (1 - rate) + mean * rate,
        running_var=layer.running_var * (1 - rate) + var * rate,
        num_batches_tracked=count,
    )
    return output


def _is_one_sum(rows: Tensor, weight: Tensor) -> bool:
    """Whether this is a head with one output, for which the CPU's batched product is up to three times slower."""
    exact = rows.dtype is weight.dtype and weight.dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
    return weight.is_cpu and weight.shape[1:] == (1, rows.shape[2]) and exact


def _linear(layer: Any, input: Tensor) -> Tensor:
    """Allocates one result for all members, where vmap's own rule has a product, a scaled bias and their sum."""
    weight, bias, level = layer.weight, layer.bias, private.transform_level()
    if bias is None or level is None or input.ndim < 2 or bias.dtype != weight.dtype:
        return linear(input, weight, bias)
    if level == 2 and not private.is_batched(weight) and private.is_vmapped(weight):
        # This is `grad` inside a single vmap, so the product is mapped wherever the bias is.
        return linear(input, weight).add_(bias)
    (w, w_dim), (b, b_dim), (x, x_dim) = [private.unwrap_batched(x, level) for x in (weight, bias, input)]
    if w_dim != 0 or b_dim != 0 or x_dim not in (0, None):
        return linear(input, weight, bias)
    x = x.expand(len(w), *x.shape) if x_dim is None else x
    rows = x if x.ndim == 3 else x.flatten(1, -2)
    if _is_one_sum(rows, w):
        output = (rows * w).sum(-1, keepdim=True) + b.unsqueeze(1)
    else:
        output = torch.baddbmm(b.unsqueeze(1), rows, w.mT)
    return private.add_batch_dim(output if x.ndim == 3 else output.unflatten(1, x.shape[1:-1]), 0, level)


def _through(forward: Callable[..., Any], layer: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    return forward(layer(), *args, **kwargs)


def _replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> None:
    if torch.compiler.is_compiling():
        layer.__dict__["forward"] = functools.partial(forward, layer)
    else:  # a cycle would keep the weights alive until the next garbage collection
        layer.__dict__["forward"] = functools.partial(_through, forward, weakref.ref(layer))


def _do_nothing() -> None:
    pass


def keep_unflattened(layer: nn.Module, keep: bool = True) -> None:
    """Stop a recurrent layer from moving its weights into one buffer for cuDNN, since they are not its own."""
    if isinstance(layer, nn.RNNBase):
        layer.__dict__["flatten_parameters"] = _do_nothing
        if not keep:
            del layer.flatten_parameters


def adapt(layers: list[nn.Module]) -> None:
    """Prepare the copies of a module's layers for one call."""
    transformed = private.is_transformed()
    for layer in layers:
        keep_unflattened(layer)
        if not transformed or "forward" in layer.__dict__:
            continue
        if type(layer) is nn.Linear:
            weight = layer.__dict__[private.PARAMETERS].get("weight")
            if weight is not None and not torch.compiler.is_compiling() and private.is_vmapped(weight):
                _replace_forward(layer, _linear)
        elif isinstance(layer, _FUSED):
            _replace_forward(layer, _unfused)
            for switch in ("activation_relu_or_gelu", "use_nested_tensor"):  # compiled code does not see the mode
                if switch in layer.__dict__:
                    layer.__dict__[switch] = False
        elif isinstance(layer, private.BatchNorm) and type(layer).forward is private.BatchNorm.forward:
            _replace_forward(layer, _batch_norm)
