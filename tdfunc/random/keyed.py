"""What stands in for torch's samplers and layers inside `random.use`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdfunc import _torch
from tdfunc.core.numbers import widest_float
from tdfunc.random.arguments import require
from tdfunc.random.redirect import KeyStream, draw_with, keyed, stream_in_use
from tdfunc.random.rejection import binomial_counts, dirichlet, gamma, poisson_counts
from tdfunc.random.samplers import permutation, randint, remainder, standard_normal, unit_interval, weighted_indices
from tdfunc.random.threefry import random_bits
from tdfunc.stand_ins.attention import plain_attention
from tdfunc.tracing.stand_in_table import INITIALIZERS, Function, look_inside, stand_in

# Samplers. Each takes a key stream, and then the arguments of the function that it replaces.

#: Takes a key, a tensor with the shape and dtype to draw, and the distribution's parameters.
Filler = Callable[..., Tensor]


def _working_dtype(like: Tensor) -> torch.dtype:
    """The dtype to draw in before rounding to that of `like`: 16 bits would cut off a distribution's tails."""
    return torch.float64 if like.dtype in (torch.float64, torch.complex128) else torch.float32


def fractions(key: Tensor, like: Tensor) -> Tensor:
    """A number in [0, 1) for each element of `like`, in at least float32."""
    return unit_interval(key, tuple(like.shape), _working_dtype(like))


def _open_fractions(key: Tensor, like: Tensor) -> Tensor:
    """Numbers that are neither 0 nor 1."""
    return fractions(key, like) + torch.finfo(_working_dtype(like)).eps / 2


def _require_floats(like: Tensor) -> None:
    if not like.is_floating_point():
        raise RuntimeError(f"this distribution cannot be drawn in {like.dtype}. Use a floating-point dtype.")


def _uniform(key: Tensor, like: Tensor, low: float = 0.0, to: float = 1.0, **keywords: float) -> Tensor:
    low = keywords.get("from", low)
    if like.is_complex():
        return torch.view_as_complex(_uniform(key, torch.view_as_real(like), low, to))
    _require_floats(like)
    require(low <= to, f"uniform_ needs from <= to, not {low} and {to}.")
    drawn = fractions(key, like)
    if (low, to) == (0, 1) and drawn.dtype == like.dtype:
        return drawn
    drawn = (drawn * (to - low) + low).to(like.dtype)
    return torch.where(drawn == to, low, drawn)  # rounding may reach the upper bound


def _normal(key: Tensor, like: Tensor, mean: float | Tensor = 0.0, std: float | Tensor = 1.0) -> Tensor:
    require(std >= 0, "a normal distribution needs std >= 0.")
    if like.is_complex():
        pairs = standard_normal(key, (*like.shape, 2), _working_dtype(like))
        return torch.view_as_complex(pairs * math.sqrt(0.5)) * std + mean
    _require_floats(like)
    return standard_normal(key, tuple(like.shape), _working_dtype(like)) * std + mean


def _log_normal(key: Tensor, like: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return _normal(key, like, mean, std).exp()


def _exponential(key: Tensor, like: Tensor, lambd: float = 1.0) -> Tensor:
    _require_floats(like)
    require(lambd > 0, f"exponential_ needs lambd > 0, not {lambd}.")
    return _open_fractions(key, like).log() / -lambd


def _cauchy(key: Tensor, like: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    _require_floats(like)
    require(sigma > 0, f"cauchy_ needs sigma > 0, not {sigma}.")
    return (math.pi * (_open_fractions(key, like) - 0.5)).tan() * sigma + median


def _geometric(key: Tensor, like: Tensor, p: float) -> Tensor:
    require(0 < p < 1, f"geometric_ needs 0 < p < 1, not {p}.")
    return (_open_fractions(key, like).log() / math.log1p(-p)).ceil()


def _bernoulli(key: Tensor, like: Tensor, p: float | Tensor = 0.5) -> Tensor:
    require((p >= 0) & (p <= 1), "bernoulli needs probabilities from 0 to 1.")
    return fractions(key, like) < (p.to(like.device) if isinstance(p, Tensor) else p)


def _integers(key: Tensor, like: Tensor, *bounds: Any, **keywords: Any) -> Tensor:
    """Takes `(high)` or `(low, high)`. By default they cover all that the dtype holds exactly, from 0."""
    if len(bounds) == 1 and not keywords.keys() & {"to", "high"}:
        bounds = (0, *bounds)
    low = bounds[0] if bounds else keywords.get("from", keywords.get("low", 0))
    high = bounds[1] if len(bounds) > 1 else keywords.get("to", keywords.get("high"))
    least, most = _exact_range(like.dtype)
    high = most + 1 if high is None else high
    if like.is_floating_point():  # as in torch, large numbers are rounded
        least, most = int(torch.finfo(like.dtype).min), int(torch.finfo(like.dtype).max)
    require((low >= least) & (high - 1 <= most), f"the bounds do not fit in {like.dtype}.")
    if not isinstance(high - low, int) or high - low <= 2**16:
        return randint(key, tuple(like.shape), low, high)
    bits = random_bits(key, tuple(like.shape), wide=True)  # over more numbers, JAX's way favours the low ones
    if high - low in (2**63, 2**64):
        return bits if high - low == 2**64 else (bits & (2**63 - 1)) + low
    require(high - low < 2**63, "the bounds must be less than 2**63 apart.")
    return remainder(bits, bits.new_full((), high - low)) + low


def _exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """The first and the last of the whole numbers that a dtype holds with no gaps."""
    if dtype.is_floating_point:
        return -int(2 / torch.finfo(dtype).eps), int(2 / torch.finfo(dtype).eps)
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _filled(fill: Filler, stream: KeyStream, like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A new tensor that takes after `like`."""
    drawn = fill(stream.next_key(like.device), like, *args, **kwargs).to(like.dtype).detach()
    if not like.requires_grad:
        return drawn
    with torch.no_grad():  # `grad` lets a factory make such a tensor, but refuses `requires_grad_`
        return stream.write(like, drawn)


def _in_place(fill: Filler, stream: KeyStream, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return stream.write(target, fill(stream.next_key(target.device), target, *args, **kwargs).detach())


def _factory(fill: Filler, empty: Callable[..., Tensor], stream: KeyStream, *args: Any, **kwargs: Any) -> Tensor:
    return _filled(fill, stream, empty(*args, **kwargs))


def _take_bounds(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in ("low", "high") if name in keywords}


def _randint(stream: KeyStream, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    named = _take_bounds(options)
    *bounds, size = (*args, options.pop("size")) if "size" in options else args
    return _filled(_integers, stream, torch.empty(size, dtype=dtype or torch.int64, **options), *bounds, **named)


def _randint_like(stream: KeyStream, input: Tensor, *bounds: Any, **options: Any) -> Tensor:
    named = _take_bounds(options)
    return _filled(_integers, stream, torch.empty_like(input, **options), *bounds, **named)


def _randperm(stream: KeyStream, n: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    like = torch.empty(n, dtype=dtype or torch.int64, **options)
    require(n - 1 <= _exact_range(like.dtype)[1], f"the numbers below {n} do not fit in {like.dtype}.")
    return _filled(lambda key, like: permutation(key, like.shape[0]), stream, like)


def _torch_normal(stream: KeyStream, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _filled(_normal, stream, torch.empty(size, **options), mean, std)
    like = torch.zeros((), dtype=torch.result_type(mean, std), device="cpu") + mean + std
    # Like torch's own, the sample has a gradient of zero, and a backward pass through it is no error.
    return _filled(_normal, stream, like.detach(), mean, std) + (like * 0 if like.requires_grad else 0)


def _torch_bernoulli(stream: KeyStream, input: Tensor, p: float | None = None) -> Tensor:
    drawn = _filled(_bernoulli, stream, input.detach(), input if p is None else p)
    return drawn + input * 0 if input.requires_grad else drawn


def _multinomial(stream: KeyStream, input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    _require_floats(input)
    require(input.ndim in (1, 2) and num_samples > 0, "multinomial needs 1 or 2 dims, and at least one sample.")
    weights = input.detach().to(widest_float(input.device))
    return weighted_indices(stream.next_key(input.device), weights, num_samples, replacement or num_samples == 1)


def _gumbel_softmax(stream: KeyStream, logits: Tensor, tau: float, hard: bool, eps: float, dim: int) -> Tensor:
    noise = -_exponential(stream.next_key(logits.device), logits).log()
    soft = ((logits + noise.to(logits.dtype)) / tau).softmax(dim)
    if not hard:
        return soft
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft


def _poisson(stream: KeyStream, input: Tensor) -> Tensor:
    _require_floats(input)
    return poisson_counts(stream.next_key(input.device), input, tuple(input.shape)).to(input.dtype)


def _binomial(stream: KeyStream, count: Tensor, prob: Tensor) -> Tensor:
    return binomial_counts(stream.next_key(count.device), count, prob).to(count.dtype)


def _gamma(stream: KeyStream, input: Tensor) -> Tensor:
    return gamma(stream.next_key(input.device), input, dtype=input.dtype)


def _dirichlet(stream: KeyStream, input: Tensor) -> Tensor:
    return dirichlet(stream.next_key(input.device), input, dtype=input.dtype)


def _init_uniform(stream: KeyStream, tensor: Tensor, a: float, b: float) -> Tensor:
    with torch.no_grad():
        return _in_place(_uniform, stream, tensor, a, b)


def _init_normal(stream: KeyStream, tensor: Tensor, mean: float, std: float) -> Tensor:
    with torch.no_grad():
        return _in_place(_normal, stream, tensor, mean, std)


def _init_kaiming(stream: KeyStream, tensor: Tensor, a: float, mode: Any, nonlinearity: Any) -> Tensor:
    bound = torch.nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / max(_torch.kaiming_fan(tensor, mode), 1))
    return _init_uniform(stream, tensor, -bound, bound)


draw_with(functools.partial(_factory, _uniform, torch.empty), torch.rand)
draw_with(functools.partial(_factory, _normal, torch.empty), torch.randn)
draw_with(functools.partial(_factory, _uniform, torch.empty_like), torch.rand_like)
draw_with(functools.partial(_factory, _normal, torch.empty_like), torch.randn_like)
draw_with(_randint, torch.randint)
draw_with(_randint_like, torch.randint_like)
draw_with(_randperm, torch.randperm)
draw_with(_torch_normal, torch.normal)
draw_with(_torch_bernoulli, torch.bernoulli, Tensor.bernoulli)
draw_with(_multinomial, torch.multinomial, Tensor.multinomial)
draw_with(_gumbel_softmax, torch.nn.functional.gumbel_softmax)
draw_with(_poisson, torch.poisson)
draw_with(_binomial, torch.binomial)
draw_with(_gamma, _torch.standard_gamma)
draw_with(_dirichlet, _torch.sample_dirichlet, _torch.DirichletFunction)
draw_with(functools.partial(_in_place, _uniform), Tensor.uniform_)
draw_with(functools.partial(_in_place, _normal), Tensor.normal_)
draw_with(functools.partial(_in_place, _log_normal), Tensor.log_normal_)
draw_with(functools.partial(_in_place, _exponential), Tensor.exponential_)
draw_with(functools.partial(_in_place, _cauchy), Tensor.cauchy_)
draw_with(functools.partial(_in_place, _geometric), Tensor.geometric_)
draw_with(functools.partial(_in_place, _bernoulli), Tensor.bernoulli_)
draw_with(functools.partial(_in_place, _integers), Tensor.random_)
draw_with(_init_uniform, INITIALIZERS["uniform_"])
draw_with(_init_normal, INITIALIZERS["normal_"])
draw_with(_init_kaiming, INITIALIZERS["kaiming_uniform_"])


# Layers that draw inside a kernel.

#: What SELU tends to for very negative inputs. Alpha dropout puts it in the place of a dropped value.
_SELU_LIMIT = -1.7580993408473766


def _kept(stream: KeyStream, input: Tensor, p: float, channels: bool = False) -> Tensor:
    """Which elements, or whole channels, dropout keeps."""
    require(0 <= p <= 1, f"dropout needs a probability from 0 to 1, not {p}.")
    require(input.ndim >= 2 or not channels, "dropout of whole channels needs an input with at least 2 dims.")
    require(not input.is_nested, "random.use has no dropout for a nested tensor. Apply it to the values().")
    shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if channels else tuple(input.shape)
    return unit_interval(stream.next_key(input.device), shape, torch.float32) >= p


def _dropout(
    stream: KeyStream, input: Tensor, p: float, train: bool, channels: bool = False, alpha: bool = False
) -> Tensor:
    if not train or p == 0:
        return input
    kept = _kept(stream, input, p, channels)
    if p == 1 or not alpha:
        return input * kept * (0 if p == 1 else 1 / (1 - p))
    scale = ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5  # restores a mean of 0 and a variance of 1
    return (torch.where(kept, input, _SELU_LIMIT) - p * _SELU_LIMIT) * scale


def _native_dropout(stream: KeyStream, input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return torch.native_dropout(input, p, train)
    kept = _kept(stream, input, p)
    return input * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _rrelu(
    stream: KeyStream, input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    require(lower <= upper, f"rrelu needs lower <= upper, not {lower} and {upper}.")
    if not training:
        return functional.leaky_relu(input, (lower + upper) / 2)
    slopes = fractions(stream.next_key(input.device), input) * (upper - lower) + lower
    return input * torch.where(input > 0, 1, slopes).to(input.dtype)


def _layer_in_place(
    layer: Callable[..., Tensor], stream: KeyStream, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    old = input.clone()  # the backward pass may need these values
    output = layer(stream, old, *args, **kwargs)
    return input if output is old else stream.write(input, output)


@stand_in(functional.scaled_dot_product_attention, when=keyed)
def _attention(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    has_dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return (plain_attention if has_dropout else original)(*args, **kwargs)


@stand_in(torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm, when=keyed)
def _recurrent(kernel: Function, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Runs one layer at a time, with dropout between them."""
    packed = not isinstance(args[2], bool)
    sizes, (hidden, weights, biased, depth, p, train, both_ways, *batch_first) = args[:packed], args[packed:]
    if not train or not p:
        return kernel(x, *args)
    ways, count, finals = 1 + both_ways, len(weights) // depth, []
    # Masks are drawn with time first, so that they match those of the step-by-step layers that run under vmap.
    x = x.transpose(0, 1) if any(batch_first) else x
    for layer in range(depth):
        rows = slice(layer * ways, (layer + 1) * ways)
        state = hidden[rows] if isinstance(hidden, Tensor) else [part[rows] for part in hidden]
        options = (biased, 1, 0.0, train, both_ways, *[False for _ in batch_first])
        x = _dropout(stream_in_use(), x, p, layer > 0)
        x, *final = kernel(x, *sizes, state, weights[layer * count : (layer + 1) * count], *options)
        finals.append(final)
    return x.transpose(0, 1) if any(batch_first) else x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]


def _fractional_pool(
    pool: Callable[..., Any], dims: int, stream: KeyStream, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get(_torch.POOLING_SAMPLES) is None:
        shape = (x.shape[0] if x.ndim == dims + 2 else 1, x.shape[-dims - 1], dims)
        kwargs[_torch.POOLING_SAMPLES] = unit_interval(stream.next_key(x.device), shape, x.dtype)
    return pool(x, *args, **kwargs)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "dropout": _dropout,
    "feature_dropout": functools.partial(_dropout, channels=True),
    "alpha_dropout": functools.partial(_dropout, alpha=True),
    "feature_alpha_dropout": functools.partial(_dropout, channels=True, alpha=True),
    "rrelu": _rrelu,
}

for _name, _layer in _ELEMENTWISE.items():
    draw_with(_layer, getattr(torch, _name))
    draw_with(functools.partial(_layer_in_place, _layer), getattr(torch, f"{_name}_"))
for _dims in (2, 3):
    for _pool in [getattr(functional, f"fractional_max_pool{_dims}d{suffix}") for suffix in ("", "_with_indices")]:
        draw_with(functools.partial(_fractional_pool, _pool, _dims), _pool)
draw_with(_native_dropout, torch.native_dropout)
look_inside(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d, when=keyed)
look_inside(functional.alpha_dropout, functional.feature_alpha_dropout, functional.rrelu, when=keyed)
look_inside(functional.multi_head_attention_forward, when=keyed)
