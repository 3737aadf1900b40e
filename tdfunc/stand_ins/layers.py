"""What torch's own layers need in order to run well under `vmap` and `grad`. Only copies of modules are touched."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, embedding, linear, normalize
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.weight_norm import WeightNorm

from tdfunc import _torch
from tdfunc.stand_ins.autocast import AUTOCAST, is_autocasting
from tdfunc.stand_ins.recurrent import KERNELS
from tdfunc.stand_ins.second_order import SECOND_ORDER, WEIGHT_NORM
from tdfunc.stand_ins.table import Rerouted, StandIns
from tdfunc.stand_ins.torch_checkpoint import allow_requires_grad, run_without_checkpoints
from tdfunc.stand_ins.value_readers import MAPPED_READS
from tdfunc.tree.pytrees import tensors_of

_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED = (nn.RNNBase, nn.RNNCellBase, nn.Embedding, *_ATTENTION, _torch.SpectralNorm)
_NO_SECOND_DERIVATIVE = (nn.Hardsigmoid, nn.Mish, nn.SiLU)
_PLAIN = {kind.__module__ for kind in (nn.Linear, nn.ReLU, nn.Sequential, nn.Dropout, nn.Conv1d, nn.Flatten)}


def _normalize_into(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = normalize(*args, **kwargs)
    return result if out is None else out.copy_(result)


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, *args: Any, **kwargs: Any) -> Tensor:
    """vmap's rule joins the members' tables into one, where only the first has a padding row."""
    if kwargs.get("sparse") and _torch.is_vmapped(weight) and torch.is_grad_enabled() and _is_recorded(weight):
        raise RuntimeError("vmap has no sparse gradients. Give the embedding sparse=False.")
    output = embedding(input, weight, padding_idx, *args, **kwargs)
    if padding_idx is None:
        return output
    return torch.where((input == padding_idx % weight.shape[0]).unsqueeze(-1), output.detach(), output)


_UNFUSED = KERNELS | {normalize: _normalize_into, embedding: _embedding}


def _rerouted(stand_ins: StandIns, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Rerouted(stand_ins):
        return forward(*args, **kwargs)


def _with_mapped_buffers(layer: Any, input: Tensor) -> Any:
    """Maps a layer's floating-point buffers as its input is, so that it may write into them."""
    buffers = layer.__dict__[_torch.BUFFERS]
    for key, buffer in list(buffers.items()):
        if buffer is not None and (buffer.is_floating_point() or buffer.is_complex()):
            buffers[key] = buffer + input.detach().new_zeros((), dtype=buffer.dtype)
    return type(layer).forward(layer, input)


def _batch_norm(layer: Any, input: Tensor) -> Tensor:
    """Rebinds the running statistics, since a transform may refuse to write into them."""
    own = layer.weight if layer.running_mean is None else layer.running_mean
    if own is not None and own.dtype == torch.float32 and input.dtype in (torch.float16, torch.bfloat16):
        return _batch_norm(layer, input.float()).to(input.dtype)  # as autocast needs; vmap's rule takes one dtype
    if not layer.training or not layer.track_running_stats or layer.running_mean is None:
        return _torch.BatchNorm.forward(layer, input)
    _torch.check_batch_norm_input(layer, input)
    mean, var = [input.detach().new_zeros(x.shape, dtype=x.dtype) for x in (layer.running_mean, layer.running_var)]
    output = batch_norm(input, mean, var, layer.weight, layer.bias, True, 1.0, layer.eps)
    count = layer.num_batches_tracked + 1
    rate = 1 / count.to(mean.dtype) if layer.momentum is None else layer.momentum
    layer.__dict__[_torch.BUFFERS].update(
        running_mean=layer.running_mean * (1 - rate) + mean * rate,
        running_var=layer.running_var * (1 - rate) + var * rate,
        num_batches_tracked=count,
    )
    return output


def _has_one_output(rows: Tensor, weight: Tensor) -> bool:
    """Whether this is a head with one output, for which the CPU's batched product is up to three times slower."""
    if (shape := weight.shape)[-2:-1] != (1,) or shape[-1] != rows.shape[-1] or not weight.is_cpu:
        return False
    return rows.dtype is (dtype := weight.dtype) and dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")


def _linear(layer: Any, input: Tensor) -> Tensor:
    """Allocates one result for all members, where vmap's own rule has a product, a scaled bias and their sum."""
    weight, bias, level = layer.weight, layer.bias, _torch.transform_level()
    if bias is None or level is None or input.ndim < 2 or bias.dtype != weight.dtype:
        return linear(input, weight, bias)
    if level == 2 and not _torch.is_batched(weight) and _torch.is_vmapped(weight):
        # This is `grad` inside a single vmap, so the product is mapped wherever the bias is.
        one_output = _has_one_output(input, weight)
        return ((input * weight).sum(-1, keepdim=True) if one_output else linear(input, weight)).add_(bias)
    (w, w_dim), (b, b_dim), (x, x_dim) = [_torch.unwrap_batched(x, level) for x in (weight, bias, input)]
    if w_dim != 0 or b_dim != 0 or x_dim not in (0, None):
        return linear(input, weight, bias)
    x = x.expand(len(w), *x.shape) if x_dim is None else x
    rows = x if x.ndim == 3 else x.flatten(1, -2)
    if _has_one_output(rows, w):
        output = (rows * w).sum(-1, keepdim=True) + b.unsqueeze(1)
    else:
        output = torch.baddbmm(b.unsqueeze(1), rows, w.mT)
    return _torch.add_batch_dim(output if x.ndim == 3 else output.unflatten(1, x.shape[1:-1]), 0, level)


def _call_with_layer(forward: Callable[..., Any], layer: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(layer(), *args, **kwargs)


def _replace_forward(layer: nn.Module, forward: Callable[..., Any]) -> None:
    if torch.compiler.is_compiling():
        layer.__dict__["forward"] = functools.partial(forward, layer)
    else:  # a cycle would keep the weights alive until the next garbage collection
        layer.__dict__["forward"] = functools.partial(_call_with_layer, forward, weakref.ref(layer))


def _reroute(layer: nn.Module, stand_ins: StandIns) -> None:
    """Give a layer stand-ins. Under any function mode, attention avoids its fused kernels, which lack gradients."""
    if "forward" not in layer.__dict__:
        _replace_forward(layer, type(layer).forward)
    layer.__dict__["forward"] = functools.partial(_rerouted, stand_ins, layer.__dict__["forward"])


def _do_nothing() -> None:
    pass


def keep_unflattened(layer: nn.Module, keep: bool = True) -> None:
    """Stop a recurrent layer from moving its weights into one buffer for cuDNN, since they are not its own."""
    if isinstance(layer, nn.RNNBase):
        layer.__dict__["flatten_parameters"] = _do_nothing
        if not keep:
            del layer.flatten_parameters


def is_plain(layer: nn.Module) -> bool:
    """Whether this is one of torch's simplest layers, which run no code of the user's and need no stand-in."""
    return type(layer).__module__ in _PLAIN and not isinstance(layer, nn.MultiheadAttention)


def _is_recorded(x: Tensor) -> bool:
    """Whether ordinary autograd follows `x`, outside all transforms."""
    return torch.compiler.is_compiling() or torch.func.debug_unwrap(x).requires_grad


def _is_second_order(layers: list[nn.Module], inputs: Any) -> bool:
    """Whether the gradient that a transform takes of this call may be differentiated again."""
    if torch.compiler.is_compiling():
        return _torch.derivative_levels() > 0
    (args, kwargs), tensors = inputs, []
    for layer in layers:
        tensors += [*layer.__dict__[_torch.PARAMETERS].values(), *layer.__dict__[_torch.BUFFERS].values()]
    for value in (*args, *kwargs.values()):
        tensors += [value] if type(value) is Tensor else tensors_of(value)
    tensors = [x for x in tensors if x is not None]
    if any([torch.func.debug_unwrap(x).requires_grad for x in tensors]):  # autograd counts as one derivative
        return _torch.derivative_levels() > 0
    # Counting the transforms is slow, and needless for a single one, or for two of which one is a vmap.
    depth = _torch.transform_level()
    if depth == 1 or (depth == 2 and any(map(_torch.is_vmapped, tensors))):
        return False
    return _torch.derivative_levels() > 1


@_torch.untraced
def _forward_mentions(kind: Any, word: str) -> bool:
    """Whether a class's `forward` uses a name. The wrapper that the decorator `autocast` makes counts as using it."""
    code = getattr(kind.forward, "__code__", None)
    return code is not None and (word in code.co_names or f"{word}_instance" in code.co_freevars)


def _adapt_layer(layer: nn.Module) -> None:
    kind, state = type(layer), layer.__dict__
    if kind is _torch.SpectralNorm and layer.training:
        _replace_forward(layer, _with_mapped_buffers)
    if isinstance(layer, _FUSED) or _forward_mentions(kind, "embedding"):
        _reroute(layer, _UNFUSED)
        for switch in ("activation_relu_or_gelu", "use_nested_tensor"):  # these select fused kernels when compiling
            if switch in state:
                state[switch] = False
    elif kind.forward is _torch.BatchNorm.forward:
        _replace_forward(layer, _batch_norm)
    elif kind.forward is _torch.InstanceNorm.forward and layer.training and layer.running_mean is not None:
        _replace_forward(layer, _with_mapped_buffers)


def _may_be_weight_norm(layer: nn.Module) -> bool:
    hooks = layer.__dict__[_torch.FORWARD_PRE_HOOKS].values()
    return type(layer) is ParametrizationList or any([isinstance(hook, WeightNorm) for hook in hooks])


def adapt(layers: list[nn.Module], inputs: Any, entry: Callable[..., Any]) -> Callable[..., Any]:
    """Prepare the copies of a module's layers for one call, and return what to call in place of `entry`.

    `inputs` has the call's arguments and keywords. `entry` is the copy of the root, or a method of it.
    """
    plain, has_weight_norm = entry is layers[0], False
    for layer in layers:
        if isinstance(layer, (nn.RNNBase, ParametrizationList)) or layer.__dict__[_torch.FORWARD_PRE_HOOKS]:
            keep_unflattened(layer)
            has_weight_norm = has_weight_norm or _may_be_weight_norm(layer)
    compiling = torch.compiler.is_compiling()
    if has_weight_norm and torch.is_grad_enabled() and not compiling:  # plain autograd may differentiate twice too
        entry = functools.partial(_rerouted, WEIGHT_NORM, entry)
    if not _torch.is_transformed():
        return entry
    autocasts = is_autocasting()
    for layer in layers:
        kind, state = type(layer), layer.__dict__
        if "forward" in state or state[_torch.FORWARD_PRE_HOOKS] or state[_torch.FORWARD_HOOKS]:
            plain = False
            if not compiling:
                allow_requires_grad(state[_torch.FORWARD_HOOKS])
        if "forward" in state:
            continue
        if kind is nn.Linear:
            weight = state[_torch.PARAMETERS].get("weight")
            if weight is not None and not compiling and _torch.is_vmapped(weight):
                _replace_forward(layer, _linear)
        elif not is_plain(layer) or kind in _NO_SECOND_DERIVATIVE:
            plain, autocasts = False, autocasts or _forward_mentions(kind, "autocast")
            _adapt_layer(layer)
    if not plain and _is_second_order(layers, inputs):
        entry = functools.partial(_rerouted, SECOND_ORDER, entry)
    if autocasts:
        entry = functools.partial(_rerouted, AUTOCAST, entry)
    if compiling:
        return entry
    if plain:  # these layers index nothing
        return functools.partial(_torch.call_without, MAPPED_READS, entry)
    return functools.partial(run_without_checkpoints, entry)
