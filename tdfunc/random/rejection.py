"""The samplers that propose draws until they accept one: gamma and its kin, Poisson and binomial.

All elements take their turns together in one `while_loop`, so these run under every transform and on every device. An
element's proposals depend only on the key, its position and the turn, and not on how long the others take.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tdfunc import _torch
from tdfunc.core.numbers import widest_float
from tdfunc.leaves.entry import with_ndim
from tdfunc.random.arguments import ShapeLike, as_float_dtype, as_key, as_real, as_single_key, require, result_shape
from tdfunc.random.keying import split
from tdfunc.random.threefry import random_bits
from tdfunc.stand_ins.second_order import differentiated, is_recorded
from tdfunc.tracing.effects import any_member
from tdfunc.tracing.wrappers import at_level
from tdfunc.transforms.control import cond, while_loop
from tdfunc.tree.pytrees import describe
from tdfunc.typing import Shape


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """A number between 0 and 1, and equal to neither, from the low bits of an integer."""
    kept = 52 if dtype is torch.float64 else 23
    return ((bits & (2**kept - 1)).to(dtype) + 0.5) * 2.0**-kept


def _two_fractions(key: Tensor, shape: Shape, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype is torch.float64:
        first, second = random_bits(key, (2, *shape), wide=True).unbind(key.ndim - 1)
    else:
        first = random_bits(key, shape, wide=True)
        first, second = (first >> 32).int(), first.int()
    return _fraction(first, dtype), _fraction(second, dtype)


def _first_accepted(
    key: Tensor, shape: Shape, dtype: torch.dtype, propose: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """For each element, the first value that `propose`, given two fractions, says is accepted."""

    def turn(key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key, own_key = split(key).unbind(-2)
        return key, *propose(*_two_fractions(own_key, shape, dtype))

    def next_turn(carry: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        key, value, accepted = turn(carry[0])
        return key, torch.where(carry[2], carry[1], value), carry[2] | accepted

    return while_loop(lambda carry: any_member(~carry[2]), next_turn, turn(key))[1]


# Gamma, beta and Dirichlet. These work with logarithms, since the draws for a small concentration underflow.


def _draw_log_gamma(key: Tensor, a: Tensor, shape: Shape) -> Tensor:
    """Marsaglia and Tsang's method, and for a < 1 their rule Gamma(a) = Gamma(a + 1) * U ** (1 / a)."""
    d = torch.where(a < 1, a + 1, a) - 1 / 3
    c = (9 * d).rsqrt()

    def propose(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        normal = (2 * first - 1).erfinv() * math.sqrt(2)
        t = normal * c
        log_root = t.log1p()  # the proposal is d * (1 + t) ** 3
        # What log1p(t) has beyond the first three terms of its series. The subtraction would lose it for a small t.
        rest = torch.where(t.abs() < 0.03, t**4 * (t * (1 / 5 - t / 6) - 1 / 4), log_root - t * (1 + t * (t / 3 - 0.5)))
        return log_root, ~((t <= -1) | (second.log() > 3 * d * rest))  # NaN is accepted, so that the loop ends

    key, boost_key = split(key).unbind(-2)
    logs = d.log() + 3 * _first_accepted(key, shape, a.dtype, propose)
    boost = _fraction(random_bits(boost_key, shape, wide=a.dtype is torch.float64), a.dtype).log() / a
    return torch.where(a < 1, logs + boost, logs)


_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)


def _log_gamma_slope(a: Tensor, log_x: Tensor) -> Tensor:
    """The derivative of `log_x` by `a` that keeps the probability of a smaller draw the same."""
    dtype, wide = log_x.dtype, widest_float(log_x.device)
    a, log_x = a.to(wide), log_x.to(wide)
    digamma, split_point = a.digamma(), math.log(2)

    # Up to x = 2, differentiate the power series of the incomplete gamma function term by term.
    low = log_x.clamp(max=split_point)
    x, term, factor = low.exp(), 1 / a, (a + 1).digamma() - low
    series = term * factor
    for n in range(1, 20):
        step = 1 / (a + n)
        term, factor = term * x * step, factor + step
        series = series + term * factor

    # Beyond it, integrate (log t - digamma) * density over the nearer tail, where t = x * exp(s), until that vanishes.
    high = log_x.clamp(min=split_point)
    x = high.exp()
    fixed_x, fixed_a = x.detach(), a.detach()
    end = torch.where(fixed_x < fixed_a, -1, 1) * (50 / fixed_x).sqrt()
    for _ in range(4):  # Newton's steps, to where the density has fallen to exp(-25)
        end = end - (fixed_x * end.expm1() - fixed_a * end - 25) / (fixed_x * end.exp() - fixed_a)
    nodes, weights = [torch.tensor(each, dtype=wide, device=x.device) for each in ((_NODES + 1) / 2, _WEIGHTS / 2)]
    nodes, weights = with_ndim(nodes, x.ndim + 1), with_ndim(weights, x.ndim + 1)
    s = end * nodes
    integral = end * (weights * (high - digamma + s) * (a * s - x * s.expm1()).exp()).sum(0)
    return torch.where(log_x < split_point, series, integral).to(dtype)


class _Reparametrized(torch.autograd.Function):
    """Gives the logarithms of gamma draws their derivatives, of any order, by the concentration."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, log_x: Tensor) -> Tensor:
        return log_x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        a, log_x = ctx.saved_tensors
        return (gradient * _log_gamma_slope(a, log_x)).sum_to_size(a.shape), None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, _: Tensor) -> Tensor:
        with _torch.with_tangents():  # torch switches them off here, even those of an outer `jvp`
            a, log_x = [unpack_dual(x).primal for x in ctx.saved_tensors]
            return change * _log_gamma_slope(a, log_x)


def _log_gamma(key: Tensor, a: Tensor, shape: Shape, name: str) -> Tensor:
    """The logarithms of gamma draws, in at least float32. `name` says what `a` is, for an error."""
    require((a > 0) & (a < math.inf), f"{name} must be positive and finite.")
    a = a.to(torch.promote_types(a.dtype, torch.float32))
    logs = _draw_log_gamma(key, a.detach(), shape).clamp(min=torch.finfo(a.dtype).min)
    return _Reparametrized.apply(a.view_as(a), logs) if _may_have_derivative(a) else logs


def _may_have_derivative(a: Tensor) -> bool:
    return differentiated() or is_recorded(a) or unpack_dual(at_level(a, 0)).tangent is not None


def _inside_unit_interval(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounding must not give 0 or 1, where a density may be infinite."""
    return x.to(dtype).clamp(torch.finfo(dtype).tiny, 1 - torch.finfo(dtype).eps / 2)


def gamma(key: Tensor, a: float | Tensor, shape: ShapeLike | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers from the gamma distribution with scale 1. Multiply them by a scale, or divide them by a rate.

    >>> tdfunc.random.gamma(tdfunc.random.key(0), 3.0, (100_000,)).mean().round(decimals=1)
    tensor(3.)

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        a: The concentration: a positive number, or a tensor of them. Gradients reach it.
        shape: The shape of one draw, to which `a` broadcasts. By default it is that of `a`.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device. What would round to 0 is the dtype's smallest normal number.
    """
    key, dtype = as_key(key), as_float_dtype(dtype)
    a = as_real(a, "a", dtype, key)
    logs = _log_gamma(key, a, result_shape(key, shape, "gamma", a=a), "gamma's concentration a")
    return logs.exp().to(dtype).clamp(min=torch.finfo(dtype).tiny)


def beta(
    key: Tensor, a: float | Tensor, b: float | Tensor, shape: ShapeLike | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Numbers from the beta distribution, whose mean is `a / (a + b)`.

    >>> tdfunc.random.beta(tdfunc.random.key(0), 1.0, 3.0, (100_000,)).mean().round(decimals=2)
    tensor(0.2500)

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        a: The first concentration: a positive number, or a tensor of them. Gradients reach it.
        b: The second, likewise.
        shape: The shape of one draw, to which `a` and `b` broadcast. By default it is theirs.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device, strictly between 0 and 1.
    """
    key, dtype = as_key(key), as_float_dtype(dtype)
    a, b = as_real(a, "a", dtype, key), as_real(b, "b", dtype, key)
    shape, (key_a, key_b) = result_shape(key, shape, "beta", a=a, b=b), split(key).unbind(-2)
    log_a = _log_gamma(key_a, a, shape, "beta's concentration a")
    log_b = _log_gamma(key_b, b, shape, "beta's concentration b")
    return _inside_unit_interval((log_a - log_b).sigmoid(), dtype)


def dirichlet(key: Tensor, alpha: Tensor, shape: ShapeLike | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Rows of probabilities from the Dirichlet distribution, whose mean is `alpha / alpha.sum(-1)`.

    >>> tdfunc.random.dirichlet(tdfunc.random.key(0), torch.tensor([1.0, 4.0]), (100_000,)).mean(0).round(decimals=1)
    tensor([0.2000, 0.8000])

    Args:
        key: One key.
        alpha: Positive concentrations, with one for each category in the last dim. Gradients reach them.
        shape: The shape of the result before its last dim, to which the other dims of `alpha` broadcast. By default it
            is theirs.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device, whose last dim sums to 1.
    """
    key, dtype = as_single_key(key, "dirichlet"), as_float_dtype(dtype)
    alpha = as_real(alpha, "alpha", dtype, key)
    if not alpha.ndim or not alpha.shape[-1]:
        raise ValueError(f"dirichlet's alpha needs a last dim that lists the categories, not {describe(alpha)}.")
    shape = (*result_shape(key, shape, "dirichlet", alpha=alpha[..., 0]), alpha.shape[-1])
    return _inside_unit_interval(_log_gamma(key, alpha, shape, "dirichlet's concentration alpha").softmax(-1), dtype)


# Counts. Below a mean of 10, these add up probabilities until they pass a uniform number. From there on, they use
# Hörmann's transformed rejection (1993).


def _count_by_inversion(fraction: Tensor, chance_of_zero: Tensor, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """The smallest count whose cumulative probability reaches `fraction`. `ratio(k)` is `P(k) / P(k - 1)`."""

    def goes_on(rest: Tensor, chance: Tensor) -> Tensor:
        return (rest > chance) & (chance > 0)  # rounding may leave a rest that no later count makes up

    def step(carry: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        count, rest, chance = carry
        more = goes_on(rest, chance)
        return count + more, rest - chance, torch.where(more, chance * ratio(count + 1), 0)

    start = tuple(torch.broadcast_tensors(torch.zeros_like(fraction), fraction, chance_of_zero))
    return while_loop(lambda carry: any_member(goes_on(*carry[1:])), step, start)[0]


def _count(
    key: Tensor, shape: Shape, mean: Tensor, by_inversion: Callable[[Tensor], Tensor], propose: Callable[..., Any]
) -> Tensor:
    small_key, large_key = split(key).unbind(-2)
    small = by_inversion(_fraction(random_bits(small_key, shape, wide=True), mean.dtype))

    def propose_if_large(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        count, is_rejected = propose(first - 0.5, 0.5 - (first - 0.5).abs(), second)
        return count, ~(is_rejected & (mean >= 10))

    def with_large() -> Tensor:
        return torch.where(mean < 10, small, _first_accepted(large_key, shape, mean.dtype, propose_if_large))

    return cond(any_member(mean >= 10), with_large, lambda: small)


def _log_poisson_chance(count: Tensor, mean: Tensor) -> Tensor:
    """Stirling's series keeps the large terms from cancelling."""
    excess = count - mean
    stirling = excess - count * (excess / mean).log1p() - (2 * math.pi * count).log() / 2 - 1 / (12 * count)
    return torch.where(count < 1000, count * mean.log() - mean - (count + 1).lgamma(), stirling)


def poisson_counts(key: Tensor, rate: Tensor, shape: Shape) -> Tensor:
    """`poisson`, as floats."""
    rate = rate.detach().to(widest_float(rate.device))
    require((rate >= 0) & (rate < 2.0**62), "poisson's rate must be from 0 to 2**62.")
    small = torch.where(rate < 10, rate, 0)
    b = 0.931 + 2.53 * rate.sqrt()
    a, hat = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4)

    def propose(centred: Tensor, margin: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        count = ((2 * a / margin + b) * centred + rate + 0.43).floor()
        return count, (count < 0) | ((height * hat / (a / margin**2 + b)).log() > _log_poisson_chance(count, rate))

    return _count(key, shape, rate, lambda u: _count_by_inversion(u, (-small).exp(), lambda k: small / k), propose)


def binomial_counts(key: Tensor, trials: Tensor, chance: Tensor) -> Tensor:
    """How many of `trials` succeed, each with `chance`, as floats."""
    n, chance = torch.broadcast_tensors(*[x.detach().to(widest_float(x.device)) for x in (trials, chance)])
    require((n >= 0) & (n < math.inf), "binomial's count must be finite, and not negative.")
    require((chance >= 0) & (chance <= 1), "binomial needs probabilities from 0 to 1.")
    n, p = n.floor(), torch.minimum(chance, 1 - chance)
    mean, odds, spread, mode = n * p, p / (1 - p), (n * p * (1 - p)).sqrt(), ((n + 1) * p).floor()
    b = 1.15 + 2.53 * spread
    a, hat = 0.0248 * b + 0.01 * p - 0.0873, (2.83 + 5.1 / b) * spread

    def log_weight(count: Tensor) -> Tensor:
        return _log_poisson_chance(count, mean) + _log_poisson_chance(n - count, n - mean)

    def propose(centred: Tensor, margin: Tensor, height: Tensor) -> tuple[Tensor, Tensor]:
        count = ((2 * a / margin + b) * centred + mean + 0.5).floor()
        is_above = (height * hat / (a / margin**2 + b)).log() > log_weight(count) - log_weight(mode)
        return count, (count < 0) | (count > n) | is_above

    def by_inversion(fraction: Tensor) -> Tensor:
        chance_of_zero = torch.where(mean < 10, n * (-p).log1p(), 0).exp()
        return _count_by_inversion(fraction, chance_of_zero, lambda k: odds * (n - k + 1) / k).minimum(n)

    rarer = _count(key, tuple(n.shape), mean, by_inversion, propose)
    return torch.where(chance > 0.5, n - rarer, rarer)


def poisson(
    key: Tensor, lam: float | Tensor, shape: ShapeLike | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Counts from the Poisson distribution.

    >>> tdfunc.random.poisson(tdfunc.random.key(0), 4.0, (100_000,)).float().mean().round(decimals=1)
    tensor(4.)

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        lam: The mean: a number that is not negative, or a tensor of them.
        shape: The shape of one draw, to which `lam` broadcasts. By default it is that of `lam`.
        dtype: An integer dtype, by default int64. A count that does not fit in it raises.

    Returns:
        A tensor on the key's device.
    """
    key, dtype = as_key(key), dtype or torch.int64
    if dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        raise TypeError(f"poisson's dtype is an integer dtype, not {dtype!r}.")
    rate = as_real(lam, "lam", widest_float(key.device), key)
    counts = poisson_counts(key, rate, result_shape(key, shape, "poisson", lam=rate))
    if dtype is not torch.int64:
        require(counts <= torch.iinfo(dtype).max, f"poisson drew a count that does not fit in {dtype}.")
    return counts.to(dtype)
