"""Operations that are traced as simpler ones, which the CPU compiler lowers and can fuse.

Neither those nor the compiler repeat torch's checks of shapes, dtypes and numbers. They take only the calls that torch
accepts in a trial, and leave the others to torch, which then raises its own error.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.cpu.pointwise import C_TYPES
from tdfunc.graph.steps import View, map_arguments, tensors_among
from tdfunc.typing import Shape

aten = torch.ops.aten

#: A call with a tensor of more elements is first tried on smaller ones.
_LARGEST_TRIAL = 1 << 16


class _Like(NamedTuple):
    """What a trial needs to know of a tensor."""

    shape: Shape
    dtype: torch.dtype


def hashable(value: Any) -> Any:
    """An operation's arguments as a key, in which `1`, `1.0` and `True` differ, as do `0.0` and `-0.0`."""
    if type(value) in (list, tuple, dict, torch.Size):
        return tuple(map(hashable, value.items() if isinstance(value, dict) else value))
    return repr(value) if isinstance(value, (int, float, complex)) else value


#: The outcome of each trial so far.
_trials: dict[object, bool] = {}


def _passes_trial(op: Any, call: Any) -> bool:
    """Whether torch runs a call on zeros or, since those are no divisors, on ones."""

    def runs(value: int) -> bool:
        args, kwargs = map_arguments(lambda x: torch.full(x.shape, value, dtype=x.dtype, device="cpu"), _Like, call)
        try:
            op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError, OverflowError):
            return False
        return True

    if (key := (op, hashable(call))) not in _trials:
        if len(_trials) > 10_000:
            _trials.clear()
        with _torch.outside_modes(), _torch.plain_kernels():
            _trials[key] = runs(0) or runs(1)
    return _trials.get(key, False)


def torch_accepts(op: Any, args: Any, kwargs: dict[str, Any], is_elementwise: bool = False) -> bool:
    """Whether torch accepts a call, in which tensors may be fake or views, unless their values are wrong."""
    likes: list[_Like] = []

    def like(x: Tensor | View) -> _Like:
        likes.append(_Like(tuple(x.shape), x.dtype))
        return likes[-1]

    call = map_arguments(like, (Tensor, View), (tuple(args), kwargs))  # type: ignore[arg-type]
    if is_elementwise or any(math.prod(x.shape) > _LARGEST_TRIAL for x in likes):
        large = sorted({size for x in likes for size in x.shape if size > 4})
        smaller = {size: 5 + rank for rank, size in enumerate(large)}  # which keeps their order
        small = map_arguments(lambda x: x._replace(shape=tuple([smaller.get(n, n) for n in x.shape])), _Like, call)
        if _passes_trial(op, small):
            return True
    return _passes_trial(op, call)


#: Those for which torch's own decomposition is used.
_FROM_TORCH = """
    _prelu_kernel _prelu_kernel_backward _safe_softmax aminmax binary_cross_entropy_backward
    binary_cross_entropy_with_logits block_diag count_nonzero deg2rad glu glu_backward hardsigmoid hardsigmoid_backward
    hardswish hardswish_backward heaviside huber_loss huber_loss_backward im2col log_sigmoid_backward
    log_sigmoid_forward logit logit_backward mish mish_backward mse_loss mse_loss_backward mvlgamma
    native_batch_norm_backward native_dropout_backward native_group_norm_backward native_layer_norm_backward
    pixel_shuffle pixel_unshuffle rad2deg rot90 sinc smooth_l1_loss smooth_l1_loss_backward softshrink
    softshrink_backward special_entr
""".split()


def _plus_product(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def decomposition(term: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
        if not left.is_floating_point():
            return NotImplemented
        result = product(left, right) if alpha == 1 else product(left, right) * alpha
        return result if beta == 0 else torch.add(result, term, alpha=beta)

    return decomposition


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return (powers * powers.sum(dim, keepdim=True).reciprocal()).contiguous()


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).contiguous()


def _softmax_backward(gradient: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return ((gradient - (gradient * out).sum(dim, keepdim=True)) * out).contiguous()


def _log_softmax_backward(gradient: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return (gradient - out.exp() * gradient.sum(dim, keepdim=True)).contiguous()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    highest = x.amax(dim, keepdim=True)
    highest = torch.where(highest.isinf(), 0, highest)
    logarithm = (x - highest).exp().sum(dim, keepdim).log()
    return logarithm + highest.reshape(logarithm.shape)


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `nll_loss`, the labels as an index into `x`, whether each counts, and its weight if so."""
    counts = target.long() != ignored
    labels = torch.where(counts, target.long(), 0).reshape(x.shape[:1] + (1,) + x.shape[2:] if x.ndim > 1 else [1])
    weights = x.new_ones(()) if weight is None else weight.flatten().gather(0, labels.flatten()).view(counts.shape)
    return labels, counts, torch.where(counts, weights, 0)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    labels, counts, weights = _labels(x, target, weight, ignored)
    losses = torch.where(counts, -x.gather(min(1, x.ndim - 1), labels).view(counts.shape) * weights, 0)
    if reduction == 0 and x.ndim > 1:
        return losses, x.new_zeros(())
    return losses.sum() / weights.sum() if reduction == 1 else losses.sum(), weights.sum()


def _nll_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    labels, counts, weights = _labels(x, target, weight, ignored)
    slopes = torch.where(counts, -weights * (gradient / total if reduction == 1 else gradient), 0)
    return x.new_zeros(x.shape).scatter(min(1, x.ndim - 1), labels, slopes.reshape(labels.shape))


#: The most differences that `cdist` lays out.
_MOST_DIFFERENCES = 1 << 22


def _differences(a: Tensor, b: Tensor, p: float) -> Tensor | None:
    differences = max(a.numel() * b.shape[-2], b.numel() * a.shape[-2])
    return a.unsqueeze(-2) - b.unsqueeze(-3) if p in (1, 2) and 0 < differences <= _MOST_DIFFERENCES else None


def _exact_distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Any:
    differences = _differences(a, b, p)
    return NotImplemented if differences is None else _vector_norm(differences, p, -1)


def _exact_distances_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Any:
    if (differences := _differences(a, b, p)) is None:
        return NotImplemented
    slopes = (
        differences.sign() if p == 1 else torch.where(distances[..., None] == 0, 0, differences / distances[..., None])
    )
    return (slopes * gradient[..., None]).sum(-2)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """`cdist` by a matrix product, as torch takes it for more than a few points."""
    squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    return squares.clamp_min(0).sqrt()


def _moments(x: Tensor, dim: Any, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The variance and the mean."""
    mean = x.mean(dim, keepdim=True)
    squares = (x - mean).square().sum(dim, keepdim=keepdim)
    freedom = max(0, x.numel() // mean.numel() - (1 if correction is None else correction))
    return squares / freedom, mean.reshape(squares.shape)


def _spread(finish: Callable[[Tensor], Tensor], with_mean: bool) -> Callable[..., Any]:
    """`var` or `std`, which torch works out in float64."""

    def decomposition(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        variance, mean = _moments(x.double(), dim, correction, keepdim)
        spread = finish(variance).to(x.dtype)
        return (spread, mean.to(x.dtype)) if with_mean else spread

    return decomposition


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    variance, mean = _moments(x, list(range(-len(shape), 0)), 0, keepdim=True)
    scale = (variance + eps).rsqrt()
    return _scaled((x - mean) * scale, weight, bias, shape).contiguous(), mean, scale


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, rows: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    if not x.is_contiguous():
        return NotImplemented
    out, mean, scale = _layer_norm(x.view(rows, groups, -1), [channels // groups * area], None, None, eps)
    return _scaled(out.view(rows, channels, area), weight, bias, [-1, 1]).view(x.shape), mean[..., 0], scale[..., 0]


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> Any:
    shape, count = [-1, *[1] * (x.ndim - 2)], x.numel() // x.shape[1]
    if not training:
        out = _scaled((x - means.view(shape)) * (variances + eps).rsqrt().view(shape), weight, bias, shape)
        return out, x.new_empty(0), x.new_empty(0)
    variance, mean = _moments(x.double(), [0, *range(2, x.ndim)], 0, keepdim=False)
    for running, new in [(means, mean), (variances, variance * count / (count - 1))]:
        if running is not None:
            running.copy_(momentum * new + (1 - momentum) * running)
    mean, scale = mean.to(x.dtype), (variance + eps).rsqrt().to(x.dtype)
    return _scaled((x - mean.view(shape)) * scale.view(shape), weight, bias, shape), mean, scale


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = x.to(dtype or x.dtype)
    if ord == 2:
        return x.square().sum(dim, keepdim).sqrt()
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    return (x.abs() ** ord).sum(dim, keepdim) ** (1 / ord) if ord else NotImplemented


def _binary_cross_entropy(p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1) -> Any:
    is_valid = ((p >= 0) & (p <= 1) & (target >= 0) & (target <= 1)).all()
    aten._assert_async.msg(is_valid, "all elements of input and target should be between 0 and 1")
    loss = (target - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100)
    loss = loss if weight is None else loss * weight
    return (torch.clone, torch.mean, torch.sum)[reduction](loss) if p.shape == target.shape else NotImplemented


#: Attention with more pairs of a query and a key goes to torch's kernel, which does not store their scores.
_MOST_SCORES = 256 * 256


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if is_causal:
        scores = torch.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), scores, -math.inf)
    return scores if mask is None else scores + mask


def _is_small_attention(query: Tensor, key: Tensor) -> bool:
    return query.shape[:2] == key.shape[:2] and query.shape[2] * key.shape[2] <= _MOST_SCORES


def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, is_causal: bool = False, **options: Any
) -> Any:
    if not _is_small_attention(query, key):
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    scores = _scores(query, key, is_causal, options.get("attn_mask"), scale)
    highest = scores.amax(-1, keepdim=True)
    highest = torch.where(highest == -math.inf, 0, highest)  # a query that sees no key gives zeros
    weights = (scores - highest).exp()
    total = weights.sum(-1, keepdim=True)
    total = torch.where(total == 0, 1, total)
    return torch.empty_like(query).copy_(weights @ value / total), (highest + total.log())[..., 0]


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_total: Tensor,
    *rest: Any,
    **options: Any,
) -> Any:
    if not _is_small_attention(query, key):
        return NotImplemented
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    weights = (_scores(query, key, rest[1], options.get("attn_mask"), scale) - log_total[..., None]).exp()
    slopes = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True)) * scale
    return slopes @ key, slopes.mT @ query, weights.mT @ gradient


def _with_position(extreme: Callable[..., Tensor]) -> Callable[..., Any]:
    """`max` or `min` along a dim, with the first position of each. A NaN counts as the most extreme."""

    def decomposition(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        if not x.ndim or x.shape[dim] >= 1 << 31:
            return NotImplemented
        best, size = extreme(x, dim, True), x.shape[dim]
        positions = torch.arange(size, dtype=torch.int32, device=x.device).view(
            size, *[1] * (x.ndim - 1 - dim % x.ndim)
        )
        first = torch.where((x == best) | (x != x), positions, size).amin(dim, keepdim)
        return best.reshape(first.shape), first.long()

    return decomposition


def _position(extreme: Callable[..., Tensor]) -> Callable[..., Any]:
    def decomposition(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if not x.ndim or x.numel() >= 1 << 31 or (dim is None and keepdim):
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


def _written_into(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A copy with other values in the place of a view."""

    def decomposition(x: Tensor, new: Tensor, *place: Any) -> Tensor:
        result = x.clone()
        view(result, *place).copy_(new)
        return result

    return decomposition


def _diagonal_matrices(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    shape = list(x.shape[:-1])
    for dim in sorted([first % (x.ndim + 1), second % (x.ndim + 1)]):
        shape.insert(dim, x.shape[-1] + abs(offset))
    return _zeros_around(aten.diagonal.default)(x, shape, offset, first, second)


def _pad(x: Tensor, widths: list[int], value: float = 0) -> Any:
    if not x.is_contiguous() and x.ndim > 3:  # torch may choose another memory format
        return NotImplemented
    shape, pairs = list(x.shape), list(enumerate(zip(widths[::2], widths[1::2], strict=True), 1))
    for back, (before, after) in pairs:
        shape[-back] += before + after
    inside = result = x.new_full(shape, value)
    for back, (before, after) in pairs:
        x = x.narrow(-back, max(-before, 0), x.shape[-back] + min(before, 0) + min(after, 0))
        inside = inside.narrow(-back, max(before, 0), x.shape[-back])
    inside.copy_(x)
    return result


def _edge_sources(x: Tensor, widths: list[int], reflects: bool) -> Iterator[tuple[int, Tensor]]:
    """For each dim that is padded from its edges, the position in `x` of each element of the result."""
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        last = x.shape[-back] - 1
        positions = torch.arange(-before, last + 1 + after, device=x.device)
        yield -back, last - (last - positions.abs()).abs() if reflects else positions.clamp(0, last)


def _pad_from_edges(x: Tensor, widths: list[int], reflects: bool) -> Any:
    if min(widths) < 0 or not x.is_contiguous():
        return NotImplemented
    return functools.reduce(lambda y, source: y.index_select(*source), _edge_sources(x, widths, reflects), x)


def _pad_from_edges_backward(gradient: Tensor, x: Tensor, widths: list[int], reflects: bool) -> Any:
    if min(widths) < 0:
        return NotImplemented
    for dim, positions in _edge_sources(x, widths, reflects):
        shape = list(gradient.shape)
        shape[dim] = x.shape[dim]
        gradient = gradient.new_zeros(shape).index_add(dim, positions, gradient)
    return gradient


def _kernel_for(x: Tensor, places: Sequence[int]) -> list[int] | None:
    """The size of the windows of adaptive pooling, if they are all alike."""
    pairs = list(zip(x.shape[-2:], places, strict=True))
    return (
        [size // count for size, count in pairs] if all(count and not size % count for size, count in pairs) else None
    )


def _adaptive_max_pool(x: Tensor, places: list[int]) -> Any:
    kernel = _kernel_for(x, places)
    return NotImplemented if kernel is None else aten.max_pool2d_with_indices(x, kernel)


def _adaptive_max_pool_backward(gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return x.new_zeros(x.shape).flatten(-2).scatter_add(-1, indices.flatten(-2), gradient.flatten(-2)).view(x.shape)


def _roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Any:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        moved = shift % x.shape[dim]
        x = torch.cat(x.split([x.shape[dim] - moved, moved], dim)[::-1], dim)
    return x


def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    u, v = a.unbind(dim), b.unbind(dim)
    return torch.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], dim)


def _upsample(x: Tensor, size: list[int], *scales: float | None) -> Any:
    """By whole factors, each element is repeated."""
    (height, width), factors = x.shape[2:], [new / old for new, old in zip(size, x.shape[2:], strict=True)]
    if not x.is_contiguous() or not _are_whole(factors, scales):
        return NotImplemented
    spread = x[:, :, :, None, :, None].expand(-1, -1, height, int(factors[0]), width, int(factors[1]))
    return spread.clone(memory_format=torch.contiguous_format).view(*x.shape[:2], *size)


def _upsample_backward(gradient: Tensor, size: list[int], shape: list[int], *scales: float | None) -> Any:
    factors = [new / old for new, old in zip(size, shape[2:], strict=True)]
    if not _are_whole(factors, scales):
        return NotImplemented
    return gradient.reshape(*shape[:3], int(factors[0]), shape[3], int(factors[1])).sum([3, 5])


def _are_whole(factors: list[float], scales: Any) -> bool:
    return all(f.is_integer() for f in factors) and all(s in (None, f) for s, f in zip(scales, factors, strict=False))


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
    aten.diagonal_backward.default: _zeros_around(aten.diagonal.default),
    aten.select_scatter.default: _written_into(aten.select.int),
    aten.slice_scatter.default: _written_into(aten.slice.Tensor),
    aten.diagonal_scatter.default: _written_into(aten.diagonal.default),
    aten.diag_embed.default: _diagonal_matrices,
    aten.take.default: lambda x, index: x.flatten()[index.flatten()].view(index.shape),
    aten.trace.default: lambda x: x.diagonal().sum(),
    aten.constant_pad_nd.default: _pad,
    aten.roll.default: _roll,
    aten.linalg_cross.default: _cross,
    aten.upsample_nearest2d.default: _upsample,
    aten.upsample_nearest2d_backward.default: _upsample_backward,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.logsumexp.default: _logsumexp,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten._euclidean_dist.default: _distances,
    aten._cdist_forward.default: _exact_distances,
    aten._cdist_backward.default: _exact_distances_backward,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.adaptive_max_pool2d_backward.default: _adaptive_max_pool_backward,
    aten.nansum.default: lambda x, *args, **kwargs: torch.where(x != x, x.new_zeros(()), x).sum(
        *args or [None], **kwargs
    ),
    aten.norm.Scalar: _vector_norm,
    aten.reflection_pad1d.default: functools.partial(_pad_from_edges, reflects=True),
    aten.reflection_pad2d.default: functools.partial(_pad_from_edges, reflects=True),
    aten.replication_pad1d.default: functools.partial(_pad_from_edges, reflects=False),
    aten.replication_pad2d.default: functools.partial(_pad_from_edges, reflects=False),
    aten.reflection_pad1d_backward.default: functools.partial(_pad_from_edges_backward, reflects=True),
    aten.reflection_pad2d_backward.default: functools.partial(_pad_from_edges_backward, reflects=True),
    aten.replication_pad1d_backward.default: functools.partial(_pad_from_edges_backward, reflects=False),
    aten.replication_pad2d_backward.default: functools.partial(_pad_from_edges_backward, reflects=False),
    aten.var.correction: _spread(torch.clone, with_mean=False),
    aten.std.correction: _spread(torch.sqrt, with_mean=False),
    aten.var_mean.correction: _spread(torch.clone, with_mean=True),
    aten.std_mean.correction: _spread(torch.sqrt, with_mean=True),
    aten.native_layer_norm.default: _layer_norm,
    aten.native_group_norm.default: _group_norm,
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.max.dim: _with_position(torch.amax),
    aten.min.dim: _with_position(torch.amin),
    aten.argmax.default: _position(torch.amax),
    aten.argmin.default: _position(torch.amin),
}


def _if_compiled(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """On other devices and dtypes the parts would run in torch one by one, which is slower than the whole."""
    is_elementwise = torch.Tag.pointwise in op.tags

    def decompose(*args: Any, **kwargs: Any) -> Any:
        tensors = list(tensors_among([args, kwargs]))
        if not all(x.device.type == "cpu" and x.dtype in C_TYPES for x in tensors) or not tensors[0].numel():
            return NotImplemented
        if not torch_accepts(op, args, kwargs, is_elementwise):
            return NotImplemented
        return decomposition(*args, **kwargs)

    return decompose


@functools.cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """For each operation, a function that does the same with simpler ones, or returns `NotImplemented`."""
    table = _torch.decompositions_of([getattr(aten, name) for name in _FROM_TORCH])
    table = {op: function for op, function in table.items() if not _torch.schema_of(op).is_mutable}
    return {op: _if_compiled(op, function) for op, function in (table | _OWN).items()}
