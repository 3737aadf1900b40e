"""Stand-ins for torch's layers, whose rules under `vmap` are wrong, missing or slow, and for its checkpoints.

Those that replace a `forward` run only on the copy of a module that `nn.call` makes, so they may rebind its buffers.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn import functional

from tdfunc import _torch
from tdfunc.stand_ins.autocast import is_autocasting
from tdfunc.stand_ins.second_order import is_recorded
from tdfunc.tracing.context import captured, current, is_recording
from tdfunc.tracing.effects import require
from tdfunc.tracing.stand_in_table import Function, look_inside, mapped, stand_in, traced, transformed


@stand_in(torch.embedding, when=mapped)
def _embedding(
    original: Function,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """vmap's rule joins the members' tables and indices, so that it has one padding row, range and count for all."""
    if _torch.is_vmapped(weight):
        if sparse and torch.is_grad_enabled() and is_recorded(weight):
            raise RuntimeError("vmap has no sparse gradients. Give the embedding sparse=False.")
        if _torch.is_vmapped(indices):
            message = f"an index is out of range for an embedding with {weight.shape[0]} rows."
            require((indices >= 0) & (indices < weight.shape[0]), IndexError, message)
    # A compiler can tell that the members are independent of each other only if their tables stay apart.
    is_indexed = traced() and _torch.is_vmapped(weight) and _torch.is_vmapped(indices) and not sparse
    output = weight[indices] if is_indexed and indices.ndim else original(weight, indices, -1, False, sparse)
    if scale_grad_by_freq:
        flat = indices.flatten().long()
        counts = flat.new_zeros(weight.shape[0]).scatter_add(0, flat, torch.ones_like(flat))[flat]
        output = output.detach() + (output - output.detach()) / counts.view(*indices.shape, 1)
    return output if padding_idx < 0 else torch.where((indices == padding_idx).unsqueeze(-1), output.detach(), output)


look_inside(functional.embedding, when=mapped)


@stand_in(torch.grid_sampler, when=traced)
def _grid_sampler(original: Function, input: Tensor, *args: Any) -> Tensor:
    """On a GPU torch would choose cuDNN's kernel, which cannot be traced."""
    return (torch.grid_sampler_2d if input.ndim == 4 else original)(input, *args)


look_inside(functional.grid_sample, when=traced)


@stand_in(functional.mse_loss, when=lambda: mapped() and not is_recording())
def _mean_squared_error(original: Function, /, input: Tensor, target: Tensor, *args: Any, **options: Any) -> Tensor:
    """vmap's rule for the gradient is written in Python, and takes as long as a small model's whole backward pass."""
    is_usual = not args and {name: x for name, x in options.items() if x is not None} in ({}, {"reduction": "mean"})
    is_precise = input.dtype == target.dtype and input.dtype in (torch.float32, torch.float64)
    if not (is_usual and is_precise and input.shape == target.shape):
        return original(input, target, *args, **options)
    error = input - target
    return (error * error).mean()


@stand_in(functional.normalize, when=transformed)
def _normalize(original: Function, /, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = original(*args, **kwargs)
    return result if out is None else out.copy_(result)


@stand_in(_torch.SpectralNorm.forward, _torch.InstanceNorm.forward, when=transformed)
def _with_mapped_buffers(original: Function, layer: Any, input: Tensor) -> Any:
    """Maps a layer's floating-point buffers as its input is, so that it may write into them."""
    buffers = layer.__dict__[_torch.BUFFERS]
    for key, buffer in list(buffers.items()):
        if layer.training and buffer is not None and (buffer.is_floating_point() or buffer.is_complex()):
            buffers[key] = buffer + input.detach().new_zeros((), dtype=buffer.dtype)
    return original(layer, input)


@stand_in(_torch.BatchNorm.forward, when=transformed)
def _batch_norm(original: Function, layer: Any, input: Tensor) -> Tensor:
    """Rebinds the running statistics, since a transform may refuse to write into them."""
    own = layer.weight if layer.running_mean is None else layer.running_mean
    if own is not None and own.dtype == torch.float32 and input.dtype in (torch.float16, torch.bfloat16):
        return _batch_norm(original, layer, input.float()).to(input.dtype)  # vmap's rule takes one dtype
    if not layer.training or not layer.track_running_stats or layer.running_mean is None:
        return original(layer, input)
    _torch.check_batch_norm_input(layer, input)
    mean, var = [input.detach().new_zeros(x.shape, dtype=x.dtype) for x in (layer.running_mean, layer.running_var)]
    output = functional.batch_norm(input, mean, var, layer.weight, layer.bias, True, 1.0, layer.eps)
    count = layer.num_batches_tracked + 1
    rate = 1 / count.to(mean.dtype) if layer.momentum is None else layer.momentum
    layer.__dict__[_torch.BUFFERS].update(
        running_mean=layer.running_mean * (1 - rate) + mean * rate,
        running_var=layer.running_var * (1 - rate) + var * rate,
        num_batches_tracked=count,
    )
    return output


@stand_in(nn.Linear.forward, when=transformed)
def _linear(original: Function, layer: Any, input: Tensor) -> Tensor:
    """Allocates one result for all members, where vmap's own rule has a product, a scaled bias and their sum."""
    if torch.compiler.is_compiling() or is_autocasting() or current.only_some is not None or type(input) is not Tensor:
        return original(layer, input)
    parameters = layer.__dict__[_torch.PARAMETERS]
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if type(weight) is Tensor and type(bias) is Tensor and _torch.is_vmapped(weight) and _torch.is_vmapped(bias):
        if current.tracer is not None:
            input, weight, bias = captured(input), captured(weight), captured(bias)
        with _torch.without_function_modes():  # they would slow each read of a shape
            if input.ndim > 1 and bias.dtype == weight.dtype:
                return _mapped_linear(input, weight, bias)
    return original(layer, input)


def _mapped_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    level = _torch.transform_level() or 0
    if level == 2 and not _torch.is_batched(weight) and not _torch.is_batched(bias):
        # This is `grad` inside a single vmap, so the product is mapped wherever the bias is.
        one_output = _has_one_output(input, weight)
        return ((input * weight).sum(-1, keepdim=True) if one_output else functional.linear(input, weight)).add_(bias)
    (w, w_dim), (b, b_dim), (x, x_dim) = [_torch.unwrap_batched(x, level) for x in (weight, bias, input)]
    if w_dim != 0 or b_dim != 0 or x_dim not in (0, None):
        return functional.linear(input, weight, bias)
    x = x.expand(len(w), *x.shape) if x_dim is None else x
    rows = x if x.ndim == 3 else x.flatten(1, -2)
    if _has_one_output(rows, w):
        output = (rows * w).sum(-1, keepdim=True) + b.unsqueeze(1)
    else:
        output = torch.baddbmm(b.unsqueeze(1), rows, w.mT)
    return _torch.add_batch_dim(output if x.ndim == 3 else output.unflatten(1, x.shape[1:-1]), 0, level)


def _has_one_output(rows: Tensor, weight: Tensor) -> bool:
    """Whether this is a head with one output, for which the CPU's batched product is up to three times slower."""
    if (shape := weight.shape)[-2:-1] != (1,) or shape[-1] != rows.shape[-1] or not weight.is_cpu:
        return False
    return rows.dtype is (dtype := weight.dtype) and dtype.itemsize >= 4


@stand_in(nn.TransformerEncoderLayer.forward, nn.TransformerEncoder.forward, when=transformed)
def _unfused(original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch's fused kernels for inference lack gradients. It avoids them under a mode, except while it compiles."""
    for switch in ("activation_relu_or_gelu", "use_nested_tensor"):
        if switch in layer.__dict__:
            layer.__dict__[switch] = False
    return original(layer, *args, **kwargs)


# torch would run a checkpointed part again during the backward pass, when the transform that its tensors belong to has
# ended. Without the second run, results are the same, and only the saving of memory is lost.


@stand_in(torch.utils.checkpoint.CheckpointFunction, when=transformed)
def _reentrant_checkpoint(_: Function, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


if (_input_saver := getattr(torch.utils.checkpoint, _torch.CHECKPOINT_INPUT_SAVER, None)) is not None:
    # A result with no history makes the other kind of checkpoint run its function without hooks.
    stand_in(_input_saver, when=transformed)(lambda *_: torch.empty(0))
