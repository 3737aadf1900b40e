"""Samplers of floating-point numbers."""

import math

import torch
from torch import Tensor

from tdfunc.random.arguments import (
    ShapeLike,
    as_float_dtype,
    as_key,
    as_real,
    as_shape,
    require,
    result_shape,
    widest_float,
)
from tdfunc.random.threefry import few_bits, random_bits
from tdfunc.typing import Shape

#: For each dtype, the bits in its mantissa, and how many lower random bits JAX passes over to take them.
_BITS = {torch.float64: (52, 12), torch.float32: (23, 9), torch.float16: (10, 6), torch.bfloat16: (7, 1)}


def unit_interval(key: Tensor, shape: Shape, dtype: torch.dtype, scale: int = 1, shift: float = 0.0) -> Tensor:
    """Uniform multiples of the dtype's epsilon in [0, 1), times `scale` plus `shift`, which must need no rounding."""
    (kept, skipped), wide = _BITS[dtype], dtype is torch.float64
    mask, step = 2**kept - 1, scale * 2.0**-kept
    if (bits := few_bits(key, shape, wide)) is not None:
        return torch.from_numpy(((bits >> skipped & mask) * step + shift).reshape(shape)).to(dtype)
    drawn = (random_bits(key, shape, wide) >> skipped & mask).to(dtype).mul_(step)
    return drawn.add_(shift) if shift else drawn


def standard_normal(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """`normal`, with nothing checked."""
    just_above_minus_one = 2.0 ** -(_BITS[dtype][0] + 1) - 1
    return unit_interval(key, shape, dtype, 2, just_above_minus_one).erfinv().mul_(math.sqrt(2))


def gumbel(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Noise that, added to logits, makes their largest a sample of the categorical distribution."""
    return -(-unit_interval(key, shape, dtype).clamp(min=torch.finfo(dtype).tiny).log()).log()


def uniform(
    key: Tensor,
    shape: ShapeLike = (),
    dtype: torch.dtype | None = None,
    minval: float | Tensor = 0.0,
    maxval: float | Tensor = 1.0,
) -> Tensor:
    """Numbers spread evenly from `minval` up to `maxval`.

    >>> tdfunc.random.uniform(tdfunc.random.key(0), (3,))
    tensor([0.9477, 0.9786, 0.3323])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        dtype: A floating-point dtype, by default torch's default.
        minval: The lower bound: a number, or a tensor that broadcasts to `shape`. Gradients reach it.
        maxval: The upper bound, likewise. It is never drawn, unless scaling to the bounds rounds up to it.

    Returns:
        A tensor on the key's device.
    """
    key, dtype = as_key(key), as_float_dtype(dtype)
    if type(minval) is float and type(maxval) is float and (minval, maxval) == (0.0, 1.0):
        return unit_interval(key, as_shape(shape), dtype)
    low, high = as_real(minval, "minval", dtype, key), as_real(maxval, "maxval", dtype, key)
    shape = result_shape(key, shape, "uniform", minval=low, maxval=high)
    span = high - low
    require(
        (span >= 0) & span.isfinite(), f"uniform needs minval <= maxval, with a difference that is finite in {dtype}."
    )
    # JAX scales and shifts a float32 with a single rounding.
    exact = widest_float(key.device) if dtype is torch.float32 else dtype
    return (unit_interval(key, shape, dtype).to(exact) * span.to(exact) + low.to(exact)).to(dtype)


def normal(key: Tensor, shape: ShapeLike = (), dtype: torch.dtype | None = None) -> Tensor:
    """Normally distributed numbers with mean 0 and variance 1.

    >>> tdfunc.random.normal(tdfunc.random.key(0), (3,))
    tensor([ 1.6226,  2.0253, -0.4336])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device.
    """
    return standard_normal(as_key(key), as_shape(shape), as_float_dtype(dtype))


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(-x / math.sqrt(2)) / 2  # torch.special.ndtr loses the lower tail


def truncated_normal(
    key: Tensor,
    lower: float | Tensor,
    upper: float | Tensor,
    shape: ShapeLike | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Numbers from the part of the standard normal distribution that lies between two bounds.

    >>> tdfunc.random.truncated_normal(tdfunc.random.key(0), -2.0, 2.0, (3,))
    tensor([ 1.4560,  1.7147, -0.4127])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        lower: The lower bound: a number, which may be infinite, or a tensor. Gradients reach it.
        upper: The upper bound, likewise.
        shape: The shape of one draw, to which the bounds broadcast. By default it is theirs.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device, strictly between the bounds.
    """
    key, dtype = as_key(key), as_float_dtype(dtype)
    low, high = as_real(lower, "lower", dtype, key), as_real(upper, "upper", dtype, key)
    shape = result_shape(key, shape, "truncated_normal", lower=low, upper=high)
    require(low < high, f"truncated_normal needs lower < upper, as numbers of {dtype}.")
    wide = widest_float(key.device)
    # Probabilities are precise only near 0, so an interval above the mean is mirrored to below it.
    side = torch.where(low > 0, -1, 1)
    start, end = _normal_cdf(side * low.to(wide)), _normal_cdf(side * high.to(wide))
    # A fraction of exactly 0 would land on the bound, which may be infinite.
    fraction = unit_interval(key, shape, dtype).to(wide).clamp(min=torch.finfo(dtype).eps / 2)
    drawn = (side * torch.special.ndtri(start + fraction * (end - start))).to(dtype)
    low, high = low.detach(), high.detach()
    inside = drawn.clamp(low.nextafter(high), high.nextafter(low))
    return torch.where(start == end, torch.where(low > 0, low.nextafter(high), high.nextafter(low)), inside)
