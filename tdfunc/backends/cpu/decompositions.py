"""Operations that are traced as simpler ones, which the CPU compiler lowers and can fuse."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.cpu.pointwise import C_TYPES
from tdfunc.graph.steps import tensors_among

aten = torch.ops.aten

#: Those for which torch's own decomposition is used.
_FROM_TORCH = """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data binary_cross_entropy_with_logits celu elu
    elu_backward gelu gelu_backward hardtanh hardtanh_backward huber_loss huber_loss_backward isinf leaky_relu
    leaky_relu_backward log_sigmoid_backward log_sigmoid_forward logaddexp logsumexp mse_loss mse_loss_backward
    nan_to_num native_dropout_backward native_layer_norm_backward nll_loss_backward nll_loss_forward silu silu_backward
    smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward tril triu xlogy
""".split()


def _plus_product(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def decomposition(term: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
        if not left.is_floating_point():
            return NotImplemented
        result = product(left, right) if alpha == 1 else product(left, right) * alpha
        return result if beta == 0 else torch.add(result, term, alpha=beta)

    return decomposition


def _var_mean(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    if not x.numel():
        return NotImplemented
    mean = x.mean(dim, keepdim=True)
    squares = (x - mean).square().sum(dim, keepdim=keepdim)
    freedom = max(0, x.numel() // mean.numel() - (1 if correction is None else correction))
    return squares / freedom, mean.reshape(squares.shape)


def _from_variance(finish: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: finish(_var_mean(x, *args, **kwargs)[0]) if x.numel() else NotImplemented


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if not x.numel():
        return NotImplemented
    variance, mean = _var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    out = (x - mean) * scale if weight is None else (x - mean) * scale * weight
    return (out if bias is None else out + bias).contiguous(), mean, scale


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return x.to(dtype or x.dtype).square().sum(dim, keepdim).sqrt() if ord == 2 else NotImplemented


def _with_position(extreme: Callable[..., Tensor]) -> Callable[..., Any]:
    """`max` or `min` along a dim, with the first position of each. A NaN counts as the most extreme."""

    def decomposition(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        if not x.ndim or not x.numel():
            return NotImplemented
        best, size = extreme(x, dim, True), x.shape[dim]
        positions = torch.arange(size, device=x.device).view(size, *[1] * (x.ndim - 1 - dim % x.ndim))
        first = torch.where((x == best) | (x != x), positions, size).amin(dim, keepdim)
        return best.reshape(first.shape), first

    return decomposition


def _position(extreme: Callable[..., Tensor]) -> Callable[..., Any]:
    def decomposition(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if not x.ndim or not x.numel() or (dim is None and keepdim):
            return NotImplemented
        return _with_position(extreme)(x.flatten() if dim is None else x, dim or 0, keepdim)[1]

    return decomposition


def _zeros_around(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The backward pass of a view: zeros, with the gradient in the place of the view."""

    def decomposition(gradient: Tensor, sizes: list[int], *place: int) -> Tensor:
        result = gradient.new_zeros(sizes)
        view(result, *place).copy_(gradient)
        return result

    return decomposition


def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    shape = [1] * (len(repeats) - x.ndim) + list(x.shape)
    spread = x.reshape([n for size in shape for n in (1, size)])
    tiles = spread.expand([n for pair in zip(repeats, shape, strict=True) for n in pair])
    return tiles.clone(memory_format=torch.contiguous_format).view([a * b for a, b in zip(repeats, shape, strict=True)])


_OWN: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _plus_product(torch.mm),
    aten.addmv.default: _plus_product(torch.mv),
    aten.baddbmm.default: _plus_product(torch.bmm),
    aten.mv.default: lambda matrix, vector: torch.mm(matrix, vector.unsqueeze(1)).squeeze(1),
    aten.dot.default: lambda a, b: torch.mm(a.unsqueeze(0), b.unsqueeze(1)).reshape(()),
    aten.stack.default: lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    aten.repeat.default: _repeat,
    aten.select_backward.default: _zeros_around(aten.select.int),
    aten.slice_backward.default: _zeros_around(aten.slice.Tensor),
    aten.var_mean.correction: _var_mean,
    aten.var.correction: _from_variance(lambda variance: variance),
    aten.std.correction: _from_variance(torch.sqrt),
    aten.native_layer_norm.default: _layer_norm,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.max.dim: _with_position(torch.amax),
    aten.min.dim: _with_position(torch.amin),
    aten.argmax.default: _position(torch.amax),
    aten.argmin.default: _position(torch.amin),
}


def _if_compiled(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """On other devices and dtypes the parts would run in torch one by one, which is slower than the whole."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_compiled = all(x.is_cpu and x.dtype in C_TYPES for x in tensors_among([args, kwargs]))
        return decomposition(*args, **kwargs) if is_compiled else NotImplemented

    return decompose


@functools.cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """For each operation, a function that does the same with simpler ones, or returns `NotImplemented`."""
    table = _torch.decompositions_of([getattr(aten, name) for name in _FROM_TORCH])
    table = {op: function for op, function in table.items() if not _torch.schema_of(op).is_mutable}
    return {op: _if_compiled(function) for op, function in (table | _OWN).items()}
