"""The samplers: pure functions from a key to random numbers."""

import hashlib
import json
import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.core.node import Node
from tdfunc.core.numbers import widest_float
from tdfunc.core.packed import packed_as
from tdfunc.keys import Path
from tdfunc.random.arguments import (
    ShapeLike,
    as_float_dtype,
    as_int64,
    as_key,
    as_real,
    as_shape,
    as_single_key,
    require,
    result_shape,
)
from tdfunc.random.keying import split
from tdfunc.random.threefry import WORD, few_bits, random_bits, unsigned
from tdfunc.transforms.map import map_with_path
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import PyTree, describe, leaves_of, map_structure
from tdfunc.typing import Shape

# Samplers of floating-point numbers.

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


def _signed_fractions(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """Uniform numbers between -1 and 1, and equal to neither."""
    just_above_minus_one = 2.0 ** -(_BITS[dtype][0] + 1) - 1
    return unit_interval(key, shape, dtype, 2, just_above_minus_one)


def standard_normal(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """`normal`, with nothing checked."""
    return _signed_fractions(key, shape, dtype).erfinv().mul_(math.sqrt(2))


def standard_gumbel(key: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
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
    are_numbers = isinstance(minval, numbers.Real) and isinstance(maxval, numbers.Real)  # no device need check these
    checked: Any = maxval - minval if are_numbers else span
    is_valid = (checked >= 0) & (checked <= torch.finfo(dtype).max)
    if are_numbers:
        is_valid = is_valid and max(abs(float(minval)), abs(float(maxval))) <= torch.finfo(dtype).max
    require(is_valid, f"uniform needs minval <= maxval, with a difference that is finite in {dtype}.")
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


def exponential(key: Tensor, shape: ShapeLike = (), dtype: torch.dtype | None = None) -> Tensor:
    """Numbers from the exponential distribution with mean 1.

    >>> tdfunc.random.exponential(tdfunc.random.key(0), (3,))
    tensor([2.9501, 3.8434, 0.4039])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device.
    """
    return -(-unit_interval(as_key(key), as_shape(shape), as_float_dtype(dtype))).log1p()


def gumbel(key: Tensor, shape: ShapeLike = (), dtype: torch.dtype | None = None) -> Tensor:
    """Numbers from the standard Gumbel distribution. Added to logits, they make the largest a categorical draw.

    >>> tdfunc.random.gumbel(tdfunc.random.key(0), (3,))
    tensor([ 2.9234,  3.8326, -0.0969])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device.
    """
    return standard_gumbel(as_key(key), as_shape(shape), as_float_dtype(dtype))


def laplace(key: Tensor, shape: ShapeLike = (), dtype: torch.dtype | None = None) -> Tensor:
    """Numbers from the Laplace distribution with mean 0 and scale 1.

    >>> tdfunc.random.laplace(tdfunc.random.key(0), (3,))
    tensor([-2.2570, -3.1503,  0.4086])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        dtype: A floating-point dtype, by default torch's default.

    Returns:
        A tensor on the key's device.
    """
    signed = _signed_fractions(as_key(key), as_shape(shape), as_float_dtype(dtype))
    return signed.sign() * (-signed.abs()).log1p()


def rademacher(key: Tensor, shape: ShapeLike = (), dtype: torch.dtype | None = None) -> Tensor:
    """Random signs: -1 and 1, with equal probability.

    >>> tdfunc.random.rademacher(tdfunc.random.key(0), (4,))
    tensor([-1, -1,  1,  1])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        dtype: Any signed dtype, by default int64.

    Returns:
        A tensor on the key's device.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_signed):
        raise TypeError(f"rademacher needs a dtype that can hold -1, not {dtype!r}.")
    return (unit_interval(as_key(key), as_shape(shape), torch.float32) < 0.5).to(dtype or torch.int64) * 2 - 1


def _covariance_factor(cov: Tensor, method: str) -> Tensor:
    """A matrix whose product with its transpose is `cov`."""
    fixed = cov.detach()
    rounding = fixed.abs().amax((-2, -1), keepdim=True) * torch.finfo(cov.dtype).eps ** 0.5
    require((fixed - fixed.mT).abs() <= rounding, "multivariate_normal needs a cov that is finite and symmetric.")
    if method == "cholesky":
        factor, failure = torch.linalg.cholesky_ex(cov)
        require(
            failure == 0, 'multivariate_normal needs a positive definite cov. For a singular one, use method="svd".'
        )
        return factor
    values, vectors = torch.linalg.eigh(cov)
    require(values >= -rounding[..., 0], "multivariate_normal needs a cov with no negative eigenvalue.")
    factor = vectors * values.clamp(min=0).sqrt().unsqueeze(-2)
    return factor if method == "eigh" else factor.flip(-1)  # singular values come largest first


def multivariate_normal(
    key: Tensor,
    mean: Tensor,
    cov: Tensor,
    shape: ShapeLike | None = None,
    dtype: torch.dtype | None = None,
    method: Literal["cholesky", "eigh", "svd"] = "cholesky",
) -> Tensor:
    """Vectors from a normal distribution with the given mean and covariance.

    >>> tdfunc.random.multivariate_normal(tdfunc.random.key(0), torch.zeros(2), torch.tensor([[1.0, 0.9], [0.9, 1.0]]))
    tensor([1.6226, 2.3432])

    Args:
        key: One key.
        mean: A tensor of shape `[..., n]`. Gradients reach it.
        cov: Symmetric matrices of shape `[..., n, n]`. Gradients reach them.
        shape: The shape of the result before its last dim, to which the leading dims of `mean` and `cov` broadcast. By
            default it is theirs.
        dtype: A floating-point dtype, by default the wider of those of `mean` and `cov`.
        method: How to factor `cov`. `"cholesky"` needs it to be positive definite; the others allow a singular one.

    Returns:
        A tensor on the key's device.
    """
    key = as_single_key(key, "multivariate_normal")
    if method not in ("cholesky", "eigh", "svd"):
        raise ValueError(f'method is "cholesky", "eigh" or "svd", not {method!r}.')
    dtype = as_float_dtype(dtype or torch.promote_types(_float_dtype_of(mean), _float_dtype_of(cov)))
    wide = torch.promote_types(dtype, torch.float32)
    mean, cov = as_real(mean, "mean", wide, key), as_real(cov, "cov", wide, key)
    if not mean.ndim or not mean.shape[-1] or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ValueError(
            f"multivariate_normal needs a mean of shape [..., n] and a cov of [..., n, n], not {list(mean.shape)} and "
            f"{list(cov.shape)}."
        )
    shape = result_shape(key, shape, "multivariate_normal", mean=mean[..., 0], cov=cov[..., 0, 0])
    noise = standard_normal(key, (*shape, mean.shape[-1]), wide)
    return (mean + (noise.unsqueeze(-2) @ _covariance_factor(cov, method).mT).squeeze(-2)).to(dtype)


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(-x / math.sqrt(2)) / 2  # torch.special.ndtr loses the lower tail


def _normal_quantile(p: Tensor) -> Tensor:
    if p.device.type == "mps":  # which lacks ndtri
        return (2 * p - 1).clamp(min=torch.finfo(p.dtype).eps - 1).erfinv() * math.sqrt(2)
    return torch.special.ndtri(p)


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
    drawn = (side * _normal_quantile(start + fraction * (end - start))).to(dtype)
    low, high = low.detach(), high.detach()
    inside = drawn.clamp(low.nextafter(high), high.nextafter(low))
    return torch.where(start == end, torch.where(low > 0, low.nextafter(high), high.nextafter(low)), inside)


# Samplers of booleans, integers and rows.

Rows = TypeVar("Rows", bound=Tensor | Tree)


def _float_dtype_of(value: object) -> torch.dtype:
    return as_float_dtype(value.dtype if isinstance(value, Tensor) and value.is_floating_point() else None)


def bernoulli(key: Tensor, p: float | Tensor = 0.5, shape: ShapeLike | None = None) -> Tensor:
    """Booleans that are true with probability `p`.

    >>> tdfunc.random.bernoulli(tdfunc.random.key(0), 0.5, (4,))
    tensor([False, False,  True,  True])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        p: A number from 0 to 1, or a tensor of them. The draw has the precision of its dtype.
        shape: The shape of one draw, to which `p` broadcasts. By default it is that of `p`.

    Returns:
        A boolean tensor on the key's device.
    """
    key, dtype = as_key(key), _float_dtype_of(p)
    chance = as_real(p, "p", dtype, key)
    shape = result_shape(key, shape, "bernoulli", p=chance)
    checked = chance if isinstance(p, Tensor) else float(p)
    require((checked >= 0) & (checked <= 1), "bernoulli needs probabilities p from 0 to 1. For logits, use sigmoid.")
    return unit_interval(key, shape, dtype) < chance


def _offsets_from_32_bits(high: Tensor, low: Tensor, span: Tensor) -> Tensor:
    """The remainder of a number with two words, in the wrapping 32-bit arithmetic that JAX uses."""
    high_weight = ((2**16 % span) ** 2 & WORD) % span
    return ((unsigned(high) % span * high_weight + unsigned(low) % span) & WORD) % span


def remainder(bits: Tensor, span: Tensor) -> Tensor:
    """`bits % span`, where the sign bit counts as 2**63."""
    half = ((bits >> 1) & (2**63 - 1)) % span
    excess = half - span + half + (bits & 1)
    return torch.where(excess < 0, excess + span, excess)


def _offsets_from_64_bits(high: Tensor, low: Tensor, span: Tensor) -> Tensor:
    """The same in wrapping 64-bit arithmetic, where the high word counts only for a span below 2**32."""
    high_weight = remainder((2**32 % span) ** 2, span)
    return remainder(remainder(high, span) * high_weight + remainder(low, span), span)


def randint(key: Tensor, shape: ShapeLike, minval: int | Tensor, maxval: int | Tensor) -> Tensor:
    """Whole numbers spread evenly from `minval` to `maxval - 1`.

    >>> tdfunc.random.randint(tdfunc.random.key(0), (5,), 0, 10)
    tensor([9, 0, 2, 3, 1])

    Args:
        key: A key. A batch of keys gives a draw for each, in leading dims.
        shape: The shape of one draw.
        minval: The lowest number: an int, or an integer tensor that broadcasts to `shape`.
        maxval: One more than the highest number, likewise.

    Returns:
        An int64 tensor on the key's device.
    """
    key = as_key(key)
    low, high = as_int64(minval, "minval", key.device), as_int64(maxval, "maxval", key.device)
    shape = result_shape(key, shape, "randint", minval=low, maxval=high)
    least, limit = [x if isinstance(x, Tensor) else int(x) for x in (minval, maxval)]
    require(all([x < 2**63 for x in (least, limit) if isinstance(x, int)]), "the bounds of randint must fit in int64.")
    ordered = (low < high) & (high - low > 0) if isinstance(least - limit, Tensor) else 0 < limit - least < 2**63
    require(ordered, "randint needs minval < maxval, with a difference below 2**63.")
    span = (high - low).clamp(min=1)  # unchecked bounds must not divide by zero
    upper, lower = [random_bits(part, shape, wide=True) for part in split(key).unbind(-2)]
    narrow = _offsets_from_32_bits(upper >> 32 ^ upper, lower >> 32 ^ lower, span)
    if isinstance(least, int) and isinstance(limit, int) and least >= -(2**31) and limit <= 2**31:
        return low + narrow
    return low + torch.where((low >= -(2**31)) & (high <= 2**31), narrow, _offsets_from_64_bits(upper, lower, span))


def _count_rows(rows: object, name: str, axis: int) -> int:
    """How many items an int, a tensor or a tree offers."""
    if isinstance(rows, (Tensor, Tree)) and rows.ndim:
        return rows.size(axis)
    if isinstance(rows, bool) or not isinstance(rows, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} is an int, or a tensor or tree that has rows, not {describe(rows)}.")
    return as_shape(rows, name)[0]


def _take(rows: Any, index: Tensor, axis: int) -> Any:
    if not isinstance(rows, (Tensor, Tree)):
        return index
    index = index.to(rows.device) if isinstance(rows, Tensor) else index
    # A 0-d index would be read as a Python number, which vmap and jit cannot do.
    taken = rows[(slice(None),) * (axis % rows.ndim) + (index if index.ndim else index[None],)]
    return taken if index.ndim else taken.squeeze(axis % rows.ndim)


def _random_order(key: Tensor, shape: Shape, axis: int) -> Tensor:
    """Indices that shuffle each line along `axis`. Sorting again makes ties among 32-bit numbers harmless."""
    order = torch.zeros((*key.shape[:-1], *shape), dtype=torch.int64, device=key.device)
    for step in range(math.ceil(3 * math.log(max(math.prod(shape), 1)) / math.log(WORD))):
        key, subkey = split(key).unbind(-2)
        ranks = unsigned(random_bits(subkey, shape)).sort(dim=axis, stable=True).indices
        order = order.gather(axis, ranks) if step else ranks
    return order


@overload
def permutation(key: Tensor, x: int, axis: int = 0, independent: bool = False) -> Tensor: ...
@overload
def permutation(key: Tensor, x: Rows, axis: int = 0, independent: bool = False) -> Rows: ...
def permutation(key: Tensor, x: int | Tensor | Tree, axis: int = 0, independent: bool = False) -> Tensor | Tree:
    """The numbers below `x`, or the rows of a tensor or tree, in a random order.

    >>> tdfunc.random.permutation(tdfunc.random.key(0), 5)
    tensor([0, 1, 4, 3, 2])

    Args:
        key: A key. If `x` is an int, a batch of keys gives an order for each.
        x: How many numbers to order, or what to shuffle.
        axis: The dim to shuffle. For a tree it is a batch dim.
        independent: Give each line of a tensor along `axis` an order of its own.

    Returns:
        An int64 tensor, or a shuffled copy of `x`.
    """
    key = as_single_key(key, "permutation") if isinstance(x, (Tensor, Tree)) else as_key(key)
    size = _count_rows(x, "x", axis)
    if independent and isinstance(x, Tree):
        raise TypeError("independent=True shuffles only a tensor. For a tree, map permutation over its other dims.")
    if independent and isinstance(x, Tensor):
        return x.gather(axis, _random_order(key, tuple(x.shape), axis).to(x.device))
    return _take(x, _random_order(key, (size,), -1), axis)


def categorical(key: Tensor, logits: Tensor, axis: int = -1, shape: ShapeLike | None = None) -> Tensor:
    """Indices drawn with the probabilities `logits.softmax(axis)`.

    >>> tdfunc.random.categorical(tdfunc.random.key(0), torch.tensor([0.0, 1.0, -torch.inf]), shape=(5,))
    tensor([1, 1, 1, 1, 1])

    Args:
        key: One key.
        logits: Log-probabilities, which need not be normalized. Minus infinity is never drawn.
        axis: The dim of `logits` that lists the categories.
        shape: The shape of the result, to which the other dims of `logits` broadcast. By default it is theirs.

    Returns:
        An int64 tensor on the device of `logits`.
    """
    key = as_single_key(key, "categorical")
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or not logits.ndim or not logits.size(axis):
        raise TypeError(f"logits is a floating-point tensor with at least one category, not {describe(logits)}.")
    logits, axis = logits.detach(), axis % logits.ndim - logits.ndim
    largest = logits.amax(axis)
    require(largest > -math.inf, "categorical needs logits without NaN, and one above minus infinity in each row.")
    sizes = list(result_shape(key, shape, "categorical", logits=largest))
    sizes.insert(len(sizes) + axis + 1, logits.size(axis))
    # The noise that 16 bits can hold is so coarse that unlikely categories would never be drawn.
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return (standard_gumbel(key.to(logits.device), tuple(sizes), dtype) + logits.to(dtype)).argmax(axis)


def weighted_indices(key: Tensor, weights: Tensor, count: int, replace: bool) -> Tensor:
    """`count` indices into the last dim of `weights` for each of its rows, in proportion to the weights."""
    usable = (weights >= 0).all(-1) & weights.isfinite().all(-1) & (weights > 0).any(-1)
    require(usable, "probabilities must be finite and not negative, and not all zero.")
    if not replace:
        require((weights > 0).sum(-1) >= count, f"fewer than {count} items can be drawn. Draw with replacement.")
        return (standard_gumbel(key, tuple(weights.shape), weights.dtype) + weights.log()).topk(count).indices
    totals = weights.cumsum(-1)
    marks = totals[..., -1:] * (1 - unit_interval(key, (*weights.shape[:-1], count), weights.dtype))
    if count == 1:  # a policy's usual case, which a compiler can fuse
        return (totals < marks).sum(-1, keepdim=True)
    return torch.searchsorted(totals + marks.new_zeros(()), marks)  # the sum maps both alike, which vmap prefers


@overload
def choice(
    key: Tensor, a: int, shape: ShapeLike = (), replace: bool = True, p: Tensor | None = None, axis: int = 0
) -> Tensor: ...
@overload
def choice(
    key: Tensor, a: Rows, shape: ShapeLike = (), replace: bool = True, p: Tensor | None = None, axis: int = 0
) -> Rows: ...
def choice(
    key: Tensor,
    a: int | Tensor | Tree,
    shape: ShapeLike = (),
    replace: bool = True,
    p: Tensor | None = None,
    axis: int = 0,
) -> Tensor | Tree:
    """A sample of the numbers below `a`, or of the rows of a tensor or tree.

    >>> data = tdfunc.freeze({"word": ["a", "b", "c", "d", "e"]}, [5])
    >>> tdfunc.random.choice(tdfunc.random.key(0), data, (3,), replace=False)["word"].tolist()
    ['a', 'b', 'e']

    Args:
        key: One key.
        a: How many numbers to choose from, or what to take rows of.
        shape: The shape of the sample.
        replace: Whether an item may be drawn more than once.
        p: A weight for each item. They need not sum to 1. By default all are equal.
        axis: The dim of `a` to take from. For a tree it is a batch dim.

    Returns:
        An int64 tensor of `shape`, or rows of `a` with `shape` in the place of `axis`.
    """
    key, size, shape = as_single_key(key, "choice"), _count_rows(a, "a", axis), as_shape(shape)
    count = math.prod(shape)
    require(size > 0 or count == 0, "choice cannot draw from nothing: `a` is empty.")
    require(replace or count <= size, f"choice cannot draw {count} of {size} items with replace=False.")
    if p is None or count == 0:
        index = randint(key, (count,), 0, max(size, 1)) if replace else _random_order(key, (size,), -1)[:count]
    else:
        weights = as_real(p, "p", torch.promote_types(_float_dtype_of(p), torch.float32), key).detach()
        require(weights.shape == (size,), f"p needs one weight for each of {size} items, not {list(weights.shape)}.")
        index = weighted_indices(key, weights, count, replace)
    return _take(a, index.view(shape), axis)


# A draw for each leaf of a tree.

T = TypeVar("T")


@_torch.untraced
def _digest(path: Path, visit: int) -> tuple[int, int]:
    """Two words that stand for a path, and are the same in every process."""
    digest = hashlib.sha256(json.dumps([[str(part) for part in path], visit]).encode()).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:8])


def _with_a_row_for_each_key(batch: Shape, value: PyTree) -> PyTree:
    """`value` with `batch` leading its batch size. If it has no batch dims, it is expanded."""
    if not any([isinstance(leaf, Tree) and leaf.ndim for leaf in leaves_of(value)]):
        return map_structure(lambda x: x.expand(*batch, *x.shape) if isinstance(x, (Tensor, Tree)) else x, value)
    for leaf in leaves_of(value):
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"a batch of {list(batch)} keys needs a batch size that starts with it, or none, not "
                f"{list(leaf.shape)}. For a whole draw for each key, map over the keys with tdfunc.vmap."
            )
    return value


def _draw_like(sampler: Callable[[Tensor, Shape, torch.dtype], Tensor], key: Tensor, tree: Any) -> Any:
    key = as_key(key)
    batch = tuple(key.shape[:-1])
    if batch:
        tree = _with_a_row_for_each_key(batch, tree)
    visits: dict[Path, int] = {}  # ragged rows come in several groups under one path

    def draw(path: Path, leaf: Tensor) -> Tensor:
        if not leaf.is_floating_point() or leaf.dtype.itemsize < 2:
            raise TypeError(f"a {leaf.dtype} leaf cannot hold noise. Convert it, or exclude this key.")
        if leaf.is_nested:
            raise TypeError("a nested tensor has no one shape to draw. Draw for its values(), or exclude this key.")
        visits[path] = visits.get(path, 0) + 1
        own_key = key.to(leaf.device) ^ torch.tensor(_digest(path, visits[path]), device=leaf.device)
        return sampler(own_key, tuple(leaf.shape[len(batch) :]), leaf.dtype)

    if isinstance(tree, Tensor):
        return draw((), tree)
    noise = map_with_path(draw, tree)
    return packed_as(tree, noise) if isinstance(tree, Node) else noise


def normal_like(key: Tensor, tree: T) -> T:
    """Standard normal noise with the structure, shapes, dtypes and devices of a tree.

    A leaf's noise depends on the key and on the leaf's path, so other leaves may come, go or change their order.

    >>> params = tdfunc.freeze({"weight": torch.zeros(2, 3), "bias": torch.zeros(2)})
    >>> noise = tdfunc.random.normal_like(tdfunc.random.key(0), params)
    >>> (params + 0.1 * noise)["weight"].shape
    torch.Size([2, 3])

    Args:
        key: A key. A batch of keys gives a whole draw for each if the tree has no batch dims, and else one row each.
        tree: A tree, other pytree or tensor, whose tensors are all floating-point. Constants and columns pass through.

    Returns:
        The noise, packed if `tree` is a packed tree.
    """
    return _draw_like(standard_normal, key, tree)


def uniform_like(key: Tensor, tree: T) -> T:
    """Noise spread evenly over [0, 1), with the structure, shapes, dtypes and devices of a tree.

    A leaf's noise depends on the key and on the leaf's path, so other leaves may come, go or change their order.

    >>> params = tdfunc.freeze({"weight": torch.zeros(2, 3)})
    >>> bool((tdfunc.random.uniform_like(tdfunc.random.key(0), params) < 1).all())
    True

    Args:
        key: A key. A batch of keys gives a whole draw for each if the tree has no batch dims, and else one row each.
        tree: A tree, other pytree or tensor, whose tensors are all floating-point. Constants and columns pass through.

    Returns:
        The noise, packed if `tree` is a packed tree.
    """
    return _draw_like(unit_interval, key, tree)
