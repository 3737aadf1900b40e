"""Samplers of booleans, integers and rows."""

import math
import numbers
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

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
from tdfunc.random.continuous import gumbel, unit_interval
from tdfunc.random.keys import split
from tdfunc.random.threefry import WORD, random_bits, unsigned
from tdfunc.transforms.structure import describe
from tdfunc.tree.base import Tree
from tdfunc.typing import Shape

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
    size = shape[axis]
    order = torch.zeros((*key.shape[:-1], *shape), dtype=torch.int64, device=key.device)
    for step in range(math.ceil(3 * math.log(max(size, 1)) / math.log(WORD))):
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
    return (gumbel(key.to(logits.device), tuple(sizes), dtype) + logits.to(dtype)).argmax(axis)


def weighted_indices(key: Tensor, weights: Tensor, count: int, replace: bool) -> Tensor:
    """`count` indices into the last dim of `weights` for each of its rows, in proportion to the weights."""
    usable = (weights >= 0).all(-1) & weights.isfinite().all(-1) & (weights > 0).any(-1)
    require(usable, "probabilities must be finite and not negative, and not all zero.")
    if not replace:
        require((weights > 0).sum(-1) >= count, f"fewer than {count} items can be drawn. Draw with replacement.")
        return (gumbel(key, tuple(weights.shape), weights.dtype) + weights.log()).topk(count).indices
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
