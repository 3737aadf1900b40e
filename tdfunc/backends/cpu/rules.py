"""How each operation that is not elementwise is lowered: indexing, reductions, products, windows and routines.

A rule gets the operation's arguments by name, and a buffer for each result, or `None` for one that was not asked for.
It may assume that torch accepts those arguments. For what it does not cover, it raises `Unsupported`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tdfunc import _torch
from tdfunc.backends.cpu.pointwise import OPERATIONS, apply, converted, require
from tdfunc.backends.cpu.statements import (
    Access,
    Apply,
    Block,
    Constant,
    Expression,
    Lookup,
    Reduction,
    Routine,
    accesses_in,
    as_load,
    blocks_of,
    parts_of,
    restrided,
    with_accesses,
    with_dims,
)
from tdfunc.backends.cpu.values import Unsupported, Values, broadcast
from tdfunc.graph.operations import FAILED_CHECK
from tdfunc.graph.steps import Buffer, Call, View, contiguous_strides
from tdfunc.typing import Shape

Arguments: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[[Values, str, Arguments, list[Any]], None]
#: The rule for each operation, by name.
RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return add


def _only_if(is_covered: object) -> None:
    if not is_covered:
        raise Unsupported


def _has_elements(*views: View) -> bool:
    return all(view.shape and 0 not in view.shape for view in views)


def _filled(values: Values, shape: Shape, value: float, dtype: torch.dtype) -> Access:
    return values.computed(shape, Constant(value, dtype))


# Checks


@_rule("require_true _assert_async")
def _check(values: Values, name: str, given: Arguments, _: list[Buffer]) -> None:
    valid = next(iter(given.values()))
    error = (
        (ValueError, FAILED_CHECK) if name == "require_true" else (RuntimeError, given.get("assert_msg", FAILED_CHECK))
    )
    require(values, valid.shape, converted(values.read(valid), torch.bool), *error)


# Moving elements


@_rule("cat")
def _cat(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    whole, start, dim = values.allocate(results[0]), 0, given["dim"]
    for part in given["tensors"]:
        if 0 not in part.shape:
            target = restrided(whole, whole.strides, start * whole.strides[dim])
            values.store(part.shape, target, converted(values.read(part), whole.dtype), updates=start > 0)
            start += part.shape[dim]


@_rule("flip")
def _flip(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    shape = results[0].shape
    _only_if(shape)
    flipped = [dim % len(shape) for dim in given["dims"]]

    def reverse(access: Access) -> Access:
        shift = sum(access.strides[dim] * (shape[dim] - 1) for dim in flipped)
        return restrided(access, [-step if dim in flipped else step for dim, step in enumerate(access.strides)], shift)

    value = with_accesses(values.read(given["self"]), reverse)
    values.store(shape, values.allocate(results[0]), value)


def _lookup(values: Values, index: View, place: Callable[[Access], Access], spread: int, size: int, wraps: bool) -> Any:
    """The checked elements of `index`, for a shape to which `place` changes them and which repeats each `spread` times.

    Positions that are known and in range, as those of `arange` are, come back as an access without a block.
    """
    position = inner = values.read(index)
    if isinstance(inner, Apply) and inner.operation is OPERATIONS["convert"]:
        inner = inner.arguments[0]
    if isinstance(inner, Access) and inner.block is None and not inner.lookups:
        reaches = [stride * (count - 1) for stride, count in zip(inner.strides, index.shape, strict=True)]
        ends = [inner.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max)]
        if 0 <= ends[0] and ends[1] < size:
            return place(inner)
    arguments = converted(position, torch.int64), Constant(size, torch.int64), Constant(wraps, torch.bool)
    failure = values.failure(IndexError, "an index is out of range")
    checked: Expression = Apply(OPERATIONS["checked_index"], torch.int64, arguments, failure)
    return with_accesses(values.computed(index.shape, checked) if spread > 1 else checked, place)


def _looking_up(access: Access, position: Expression, size: int, stride: int) -> Access:
    if isinstance(position, Access) and position.block is None:
        strides = [own + stride * step for own, step in zip(access.strides, position.strides, strict=True)]
        return restrided(access, strides, stride * position.offset)
    return access._replace(lookups=(*access.lookups, Lookup(position, size, stride)))


def _by_indices(
    values: Values, source: Access, shape: Shape, indices: Sequence[View | None], wraps: bool
) -> tuple[Shape, Access]:
    """The shape of `source[indices]` and the access to its elements, where `None` takes a whole dim."""
    indexed = {dim: index for dim, index in enumerate(indices) if index is not None}
    picked = _broadcast_shapes([index.shape for index in indexed.values()])
    others = [dim for dim in range(len(shape)) if dim not in indexed]
    at = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0  # where torch puts the picked dims
    before, after = others[:at], others[at:]
    result = (*[shape[dim] for dim in before], *picked, *[shape[dim] for dim in after])
    strides = (*[source.strides[dim] for dim in before], *[0] * len(picked), *[source.strides[dim] for dim in after])
    access = restrided(source, strides)
    for dim, index in indexed.items():

        def place(each: Access, own: Shape = index.shape) -> Access:
            steps = [0 if size == 1 else step for size, step in zip(own, each.strides, strict=True)]
            return restrided(each, [0] * (len(before) + len(picked) - len(own)) + steps + [0] * len(after))

        spread = math.prod(result) // max(1, math.prod(index.shape))
        position = _lookup(values, index, place, spread, shape[dim], wraps)
        access = _looking_up(access, position, shape[dim], source.strides[dim])
    return result, access


def _broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    ndim = max(map(len, shapes))
    columns = zip(*[(1,) * (ndim - len(shape)) + shape for shape in shapes], strict=True)
    return tuple([next((size for size in sizes if size != 1), 1) for sizes in columns])


def _picked(values: Values, name: str, given: Arguments, source: Access, shape: Shape) -> tuple[Shape, Access]:
    """The shape of the elements that an operation reads or writes in `source`, and the access to them."""
    indices = given.get("indices", given.get("index"))
    indices = [index for index in indices if index is not None] if isinstance(indices, (list, tuple)) else [indices]
    _only_if(shape and 0 not in shape and indices and all(x.dtype in (torch.int64, torch.int32) for x in indices))
    if name in ("index", "index_put"):
        return _by_indices(values, source, shape, given["indices"], wraps=True)
    if name.startswith("embedding"):
        return _by_indices(values, source, shape, indices, wraps=False)
    dim, index = given["dim"] % len(shape), indices[0]
    if name.startswith("index_"):
        index = index if index.shape else broadcast(index, (1,))
        return _by_indices(values, source, shape, [*[None] * dim, index], wraps=name == "index_fill")
    _only_if(len(index.shape) == len(shape))
    access = restrided(source, [0 if d == dim else stride for d, stride in enumerate(source.strides)])
    position = _lookup(values, index, lambda each: each, 1, shape[dim], wraps=False)
    return index.shape, _looking_up(access, position, shape[dim], source.strides[dim])


@_rule("index index_select gather embedding")
def _gather(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    source = next(iter(given.values()))
    values.define(results[0], _picked(values, name, given, values.load(source), source.shape)[1])


def _copy_to_update(values: Values, source: View, operands: Sequence[object], result: Buffer) -> Access:
    """Fill `result` with `source`. The operands are computed first, so that the two may turn out to be one."""
    for operand in operands:
        if isinstance(operand, View) and not as_load(value := values.read(operand)) and blocks_of(accesses_in(value)):
            values.in_memory(operand.buffer)
    values.release(source)
    old = values.read(source)
    values.store(result.shape, whole := values.allocate(result), old)
    return whole


@_rule("overwrite")
def _overwrite(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    new, shape = given["value"], given["shape"]
    value = converted(values.read(new, shape), results[0].dtype)
    if set(blocks_of(accesses_in(value))) & set(blocks_of(accesses_in(values.read(given["whole"])))):
        value = values.computed(shape, value)
    whole = _copy_to_update(values, given["whole"], [], results[0])
    values.store(shape, restrided(whole, given["strides"], given["offset"]), value, updates=True)


def _masked_put(values: Values, given: Arguments, result: Buffer) -> None:
    """`x[mask] = value`, for a single value."""
    *skipped, mask = given["indices"]
    _only_if(not any(skipped) and math.prod(given["values"].shape) == 1 and not given["accumulate"])
    rest = len(result.shape) - len(skipped) - len(mask.shape)
    mask = View(mask.buffer, mask.shape + (1,) * rest, mask.strides + (0,) * rest, mask.offset)
    new = converted(values.read(given["values"], result.shape), result.dtype)
    values.define(result, apply("where", values.read(mask, result.shape), new, values.read(given["self"])))


#: For each way of combining a scattered value with the old one, the operation, and a value that changes nothing.
_COMBINATIONS = {"sum": ("add", 0), "prod": ("mul", 1), "amax": ("maximum", -math.inf), "amin": ("minimum", math.inf)}
_COMBINATIONS |= {"add": _COMBINATIONS["sum"], "multiply": _COMBINATIONS["prod"]}


@_rule("index_put index_add index_copy index_fill scatter scatter_add scatter_reduce")
def _scatter(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), indices = results, given.get("indices", ())
    if indices and indices[-1] is not None and indices[-1].dtype == torch.bool:
        return _masked_put(values, given, result)
    how = "sum" if name.endswith("add") or given.get("accumulate") else given.get("reduce")
    _only_if(how is None or how in _COMBINATIONS)
    _only_if(given.get("include_self", True) or result.dtype.is_floating_point)
    new = next(given[key] for key in ("values", "src", "source", "value") if key in given)
    whole = _copy_to_update(values, given["self"], [new, given.get("index"), *indices], result)
    shape, target = _picked(values, name, given, whole, result.shape)
    if not isinstance(new, View):
        value: Expression = Constant(new, result.dtype)
    elif "scatter" in name and new.shape:  # it may be larger than the index
        value = values.read(View(new.buffer, shape, new.strides, new.offset))
    else:
        value = converted(values.read(new, shape), result.dtype)
    if given.get("alpha", 1) != 1:
        value = apply("mul", value, given["alpha"])
    if how is not None:
        if not given.get("include_self", True):
            values.store(shape, target, Constant(_COMBINATIONS[how][1], result.dtype), collides=True)
        value = apply(_COMBINATIONS[how][0], target, value)
    values.store(shape, target, value, collides=True)


@_rule("embedding_dense_backward")
def _embedding_backward(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), indices = results, given["indices"]
    _only_if(not given["scale_grad_by_freq"])
    whole = _filled(values, result.shape, 0, result.dtype)
    shape, target = _picked(values, name, given, whole, result.shape)
    value = values.read(given["grad_output"], shape)
    if given["padding_idx"] >= 0:
        row = values.read(View(indices.buffer, shape, (*indices.strides, 0), indices.offset))
        value = apply("where", apply("eq", row, given["padding_idx"]), 0, value)
    values.store(shape, target, apply("add", target, value), collides=True)
    values.define(result, whole)


@_rule("unfold_backward")
def _unfold_backward(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), windows = results, given["grad_in"]
    _only_if(_has_elements(result.whole, windows))
    whole, dim = _filled(values, result.shape, 0, result.dtype), given["dim"] % len(result.shape)
    strides = [stride * given["step"] if d == dim else stride for d, stride in enumerate(whole.strides)]
    target = restrided(whole, [*strides, whole.strides[dim]])
    values.store(windows.shape, target, apply("add", target, values.read(windows)), collides=True)
    values.define(result, whole)


# Reductions

#: The kind of kernel that each operation needs. Booleans are reduced as integers.
_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "mean": "sum", "prod": "prod", "any_member": "any_member"}
_REDUCTIONS |= {"amax": "max", "max": "max", "any": "max", "amin": "min", "min": "min", "all": "min"}
_PAIRWISE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def _reduce(values: Values, kind: Reduction, shape: Shape, value: Expression, dims: Sequence[int]) -> Expression:
    """`values.reduce`, except that a few terms are written out, so that they fuse with what follows."""
    count = math.prod([shape[dim] for dim in dims])
    if count > 1 and (kind == "any_member" or count > 4 or count * len(parts_of(value)) > 80):
        return values.reduce(kind, shape, value, dims)
    total = None
    for position in itertools.product(*[range(shape[dim]) for dim in dims]):

        def there(x: Access, position: Shape = position) -> Access:
            shift = sum(x.strides[dim] * i for dim, i in zip(dims, position, strict=True))
            return restrided(x, [stride for dim, stride in enumerate(x.strides) if dim not in dims], shift)

        term = with_accesses(value, there)
        if total is not None and kind == "dot" and isinstance(term, Apply):
            total = apply("multiply_add", *term.arguments, total)
        else:
            total = term if total is None else apply(_PAIRWISE[kind], total, term)
    assert total is not None
    return total


@_rule(" ".join(_REDUCTIONS))
def _reduction(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    result, source, dims = results[0], next(iter(given.values())), given.get("dim")
    ndim, dims, is_logical = len(source.shape), [dims] if isinstance(dims, int) else dims, name[:3] in ("any", "all")
    _only_if(len(results) == 1 and 0 not in source.shape and "other" not in given)
    _only_if(dims is None or dims or not is_logical)
    dims = [dim % ndim for dim in dims] if dims and ndim else list(range(ndim))
    value = converted(values.read(source), torch.bool if is_logical else result.dtype)
    if value.dtype == torch.bool:
        value, name = converted(value, torch.int32), "any" if name == "sum" else name
    value = converted(_reduce(values, _REDUCTIONS[name], source.shape, value, dims), result.dtype)
    if name == "mean":
        value = apply("div", value, math.prod([source.shape[dim] for dim in dims]))
    if len(result.shape) == ndim:
        kept = [dim for dim in range(ndim) if dim not in dims]
        value = with_dims(value, [kept.index(dim) if dim in kept else None for dim in range(ndim)])
    values.define(result, value)


# Matrix products

#: About how many float32 numbers a vector register holds. It only guides choices between right ways.
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def _dot(values: Values, sizes: Shape, left: Expression, right: Expression) -> Expression:
    """The products of two batches of matrices. `sizes` are the batch, rows, columns and depth."""
    return _reduce(
        values, "dot", sizes, apply("mul", with_dims(left, (0, 1, None, 2)), with_dims(right, (0, None, 2, 1))), [3]
    )


def _with_batch(view: View) -> View:
    return view if len(view.shape) == 3 else View(view.buffer, (1, *view.shape), (0, *view.strides), view.offset)


def _transposed(view: View) -> View:
    (batch, rows, columns), (a, b, c) = view.shape, view.strides
    return View(view.buffer, (batch, columns, rows), (a, c, b), view.offset)


@_rule("mm bmm")
def _product(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), left, right = results, _with_batch(given["self"]), _with_batch(given["mat2"])
    _only_if(_has_elements(left, right) and left.dtype == result.dtype)
    (batch, rows, depth), columns = left.shape, right.shape[2]
    if depth <= 4 or max(rows, columns) < 4:  # a factor that is not repeated need not be stored
        factors = [values.read(x) if others == 1 else values.load(x) for x, others in [(left, columns), (right, rows)]]
        if rows > 1 and columns >= LANES:  # vectors run along its rows, as in the first layer of a small network
            factors[1] = _with_rows(values, right, at_any_cost=rows >= 8)
        value = _dot(values, (batch, rows, columns, depth), *factors)
    else:
        # The kernel holds runs of columns in its registers. With the factors swapped, it holds runs of rows.
        by_column, size = _is_read_by_column(values, result), batch * rows * columns
        straight = _cost(values, left, right) + size * by_column
        if _cost(values, _transposed(right), _transposed(left)) + size * (not by_column) < straight:
            value = with_dims(_tiled(values, _transposed(right), _transposed(left)), (0, 2, 1))
        else:
            value = _tiled(values, left, right)
    values.define(result, with_dims(value, range(3 - len(result.shape), 3)))


def _is_read_by_column(values: Values, result: Buffer) -> bool:
    """Whether the first reader of a product goes down its columns, as the update of a transposed weight does."""
    for step, view in values.uses[result][:1]:
        is_alike = isinstance(step, Call) and len(step.results) == 1 and step.results[0].shape == view.shape
        order = step.results[0].strides if step is not None and is_alike else contiguous_strides(view.shape)
        dims = [dim for dim, size in enumerate(view.shape) if size > 1]
        return bool(dims) and view.strides[min(dims, key=order.__getitem__)] == result.strides[-2]
    return False


def tile_vectors(columns: int) -> int:
    """How many vectors product.h takes for a row. Those of a short one are narrower."""
    return math.ceil(columns / min(LANES, 1 << columns.bit_length() - 1))


def _cost(values: Values, left: View, right: View) -> float:
    """Roughly the cycles of `_tiled`."""
    (batch, rows, depth), columns = left.shape, right.shape[2]
    if columns < 4:  # then each result is a sum along the depth
        is_along = values.load(left).strides[2] == 1 or values.is_fixed_in_loop(left.buffer)
        return batch * rows * columns * (3 + math.ceil(depth / LANES) * (1 if is_along else LANES))
    must_turn = values.load(right).strides[2] != 1 and not values.is_fixed_in_loop(right.buffer)
    return batch * depth * (max(rows, 2) * tile_vectors(columns) / 2 + must_turn * columns / 4)


def _with_rows(values: Values, view: View, at_any_cost: bool = False) -> Access:
    """A batch of matrices. If they stay the same in a loop, they are copied before it to make their rows contiguous."""
    access, is_fixed = values.load(view), values.is_fixed_in_loop(view.buffer)
    if access.strides[2] == 1 or not (is_fixed or at_any_cost):
        return access
    home, shape = (
        values.home_of(view.buffer) if is_fixed else values,
        (view.shape[0] if access.strides[0] else 1, *view.shape[1:]),
    )
    if (shape, access) not in home.turned:
        home.turned[shape, access] = home.computed(shape, access)
    turned = home.turned[shape, access]
    return restrided(turned, (turned.strides[0] if access.strides[0] else 0, *turned.strides[1:]))


def _tiled(values: Values, left: View, right: View) -> Expression:
    sizes = (*left.shape[:2], right.shape[2], left.shape[2])
    if right.shape[2] >= 4:
        return _dot(values, sizes, values.load(left), _with_rows(values, right))
    columns = _with_rows(values, _transposed(right), at_any_cost=True)
    return _dot(values, sizes, _with_rows(values, left), with_dims(columns, (0, 2, 1)))


# Windows: convolution and pooling

#: The most elements that the windows of one group of a convolution, and of all groups, may have. Laying out more would
#: take much memory, and torch's kernels are as fast there.
_MOST_WINDOWS_OF_GROUP, _MOST_WINDOWS = 1 << 21, 1 << 26


class _Array(NamedTuple):
    """Memory, with the shape that its access belongs to."""

    access: Access
    shape: Shape

    def permuted(self, dims: Sequence[int]) -> "_Array":
        return _Array(
            restrided(self.access, [self.access.strides[d] for d in dims]), tuple([self.shape[d] for d in dims])
        )

    def split(self, dim: int, sizes: Shape) -> "_Array":
        """With one dim as several. Without sizes, a dim of size 1 is dropped."""
        strides = self.access.strides
        inner = [strides[dim] * step for step in contiguous_strides(sizes)]
        access = restrided(self.access, [*strides[:dim], *inner, *strides[dim + 1 :]])
        return _Array(access, (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))

    def merged(self, values: Values, *counts: int) -> "_Array":
        """With each run of so many dims as one. It is copied if no strides can say that."""
        sizes, strides, start = [], [], 0
        for count in counts:
            run = [(self.shape[d], self.access.strides[d]) for d in range(start, start + count) if self.shape[d] > 1]
            if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(run)):
                return _Array(values.computed(self.shape, self.access), self.shape).merged(values, *counts)
            sizes.append(math.prod([size for size, _ in run]))
            strides.append(run[-1][1] if run else 0)
            start += count
        return _Array(restrided(self.access, strides), tuple(sizes))

    @property
    def turned(self) -> "_Array":
        """With its last two dims swapped."""
        *batch, rows, columns = range(len(self.shape))
        return self.permuted([*batch, columns, rows])

    @property
    def column(self) -> "_Array":
        """With one more dim, of size 1."""
        return _Array(restrided(self.access, [*self.access.strides, 0]), (*self.shape, 1))


def _loaded(values: Values, view: View) -> _Array:
    return _Array(values.load(view), view.shape)


def _allocated(values: Values, result: Buffer) -> _Array:
    return _Array(values.allocate(result), result.shape)


def _multiplied(values: Values, left: _Array, right: _Array) -> _Array:
    shape = (*left.shape[:2], right.shape[2])
    value = _dot(values, (*shape, left.shape[2]), left.access, right.access)
    return _Array(as_load(value) or values.computed(shape, value), shape)


class _Windows:
    """Windows of size `kernel` that slide over the last dims of an image, to as many `places`."""

    def __init__(self, given: Arguments, image: Shape, kernel: Sequence[int], places: Shape) -> None:
        def each(value: Sequence[int]) -> Shape:
            return tuple(value) * (len(places) // len(value))

        self.image, self.kernel, self.places = image, each(kernel), places
        self.stride, self.before = each(given.get("stride") or kernel), each(given.get("padding", [0]))
        self.dilation, self.leading = each(given.get("dilation", [1])), len(image) - len(places)
        steps = zip(places, self.stride, self.kernel, self.dilation, strict=True)
        reaches = [(count - 1) * stride + (size - 1) * dilation + 1 for count, stride, size, dilation in steps]
        ends = [before + size for before, size in zip(self.before, image[self.leading :], strict=True)]
        self.padded = (*image[: self.leading], *map(max, reaches, ends))

    def over(self, padded: Access) -> _Array:
        """The windows of a padded image. The dims are the leading ones, the kernel's and then those of the places."""
        leading, spatial = padded.strides[: self.leading], padded.strides[self.leading :]
        steps = [
            stride * factor
            for factors in (self.dilation, self.stride)
            for stride, factor in zip(spatial, factors, strict=True)
        ]
        return _Array(restrided(padded, [*leading, *steps]), (*self.image[: self.leading], *self.kernel, *self.places))

    def shift(self, padded: Access) -> int:
        """Where the image starts."""
        return sum(stride * count for stride, count in zip(padded.strides[self.leading :], self.before, strict=True))

    def of(self, values: Values, image: View, fill: float) -> _Array:
        if self.padded == self.image:
            return self.over(values.load(image))
        padded = _filled(values, self.padded, fill, image.dtype)
        values.store(
            self.image, restrided(padded, padded.strides, self.shift(padded)), values.read(image), updates=True
        )
        return self.over(padded)

    def summed(self, values: Values, windows: Expression) -> Access:
        """The image in which each element is the sum of the elements of the windows that lie on it."""
        padded = _filled(values, self.padded, 0, windows.dtype)
        target, shape = self.over(padded)
        values.store(shape, target, apply("add", target, windows), collides=True)
        return restrided(padded, padded.strides, self.shift(padded))


class _Convolution:
    """The three products of a convolution from `x` to `y`, each with a matrix that has a column for each window."""

    def __init__(self, values: Values, given: Arguments, x: Shape, y: Shape) -> None:
        self.values, self.groups, self.weight, self.y = values, given["groups"], given["weight"], y
        self.windows, self.ndim = _Windows(given, x, self.weight.shape[2:], y[2:]), len(x) - 2
        count = math.prod([*self.weight.shape[1:], y[0], *y[2:]])
        _only_if(self.weight.dtype.is_floating_point and len(x) == len(self.weight.shape) and 0 not in x + y)
        _only_if(count <= _MOST_WINDOWS_OF_GROUP and count * self.groups <= _MOST_WINDOWS)

    def _grouped(self, array: _Array) -> _Array:
        return array.split(0, (self.groups, array.shape[0] // self.groups))

    def _columns(self, x: View) -> _Array:
        n, windows = self.ndim, self.windows.of(self.values, x, 0)
        channels_first = windows.permuted([*range(1, n + 2), 0, *range(n + 2, 2 * n + 2)])
        return self._grouped(channels_first).merged(self.values, 1, n + 1, n + 1)

    def _filters(self) -> _Array:
        return self._grouped(_loaded(self.values, self.weight)).merged(self.values, 1, 1, self.ndim + 1)

    def channels(self, y: View) -> _Array:
        """`y` as a matrix for each group, with a row for each channel."""
        channels_first = _loaded(self.values, y).permuted([1, 0, *range(2, self.ndim + 2)])
        return self._grouped(channels_first).merged(self.values, 1, 1, self.ndim + 1)

    def forward(self, x: View) -> Access:
        product = _multiplied(self.values, self._filters(), self._columns(x)).merged(self.values, 2, 1)
        return product.split(1, (self.y[0], *self.y[2:])).permuted([1, 0, *range(2, self.ndim + 2)]).access

    def backward(self, channels: _Array) -> Access:
        n, columns = self.ndim, _multiplied(self.values, self._filters().turned, channels)
        spread = columns.split(2, (self.y[0], *self.y[2:])).split(1, self.weight.shape[1:])
        windows = spread.merged(self.values, 2, *[1] * (2 * n + 1))
        return self.windows.summed(
            self.values, windows.permuted([n + 1, *range(n + 1), *range(n + 2, 2 * n + 2)]).access
        )

    def weight_gradient(self, x: View, channels: _Array) -> Access:
        columns = self._columns(x)
        if channels.shape[1] >= LANES // 2:  # then only the smaller factor has to be turned
            product = _multiplied(self.values, columns, channels.turned).turned
        else:
            product = _multiplied(self.values, channels, columns.turned)
        return product.merged(self.values, 2, 1).split(1, self.weight.shape[1:]).access


@_rule("convolution")
def _convolution(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), source, bias = results, given["input"], given["bias"]
    if given["transposed"]:
        convolution = _Convolution(values, given, result.shape, source.shape)
        value: Expression = convolution.backward(convolution.channels(source))
    else:
        value = _Convolution(values, given, source.shape, result.shape).forward(source)
    if bias is not None:
        value = apply("add", value, with_dims(values.load(bias), [None, 0, *[None] * (len(result.shape) - 2)]))
    values.define(result, value)


@_rule("convolution_backward")
def _convolution_backward(values: Values, _: str, given: Arguments, results: list[Buffer | None]) -> None:
    gradient, source = given["grad_output"], given["input"]
    x, y = (gradient, source) if given["transposed"] else (source, gradient)
    convolution = _Convolution(values, given, x.shape, y.shape)
    channels = convolution.channels(y)
    makers = [
        lambda: convolution.forward(x) if given["transposed"] else convolution.backward(channels),
        lambda: convolution.weight_gradient(x, channels),
        lambda: _reduce(values, "sum", gradient.shape, values.load(gradient), [0, *range(2, len(gradient.shape))]),
    ]
    for result, is_wanted, make in zip(results, given["output_mask"], makers, strict=False):
        if result is not None:
            values.define(result, make() if is_wanted else Constant(0, result.dtype))


def _pooling_windows(name: str, given: Arguments, pooled: Shape) -> tuple[_Windows, list[int | None]]:
    """The windows, and for each of their dims the one of the pooled tensor."""
    image, ndim = given["self"].shape, 2 if "2d" in name else 3
    _only_if(_has_elements(given["self"]) and 0 not in pooled and given["self"].dtype.is_floating_point)
    places, leading = pooled[-ndim:], len(image) - ndim
    if "adaptive" in name:
        _only_if(not any(size % count for size, count in zip(image[leading:], places, strict=True)))
        given = {"kernel_size": [size // count for size, count in zip(image[leading:], places, strict=True)]}
    dims: list[int | None] = [*range(leading), *[None] * ndim, *range(leading, leading + ndim)]
    return _Windows(given, image, given["kernel_size"], places), dims


@_rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    windows, dims = _pooling_windows(name, given, results[0].shape)
    (element, shape), reduced = (
        windows.of(values, given["self"], -math.inf),
        [d for d, x in enumerate(dims) if x is None],
    )
    best = _reduce(values, "max", shape, element, reduced)
    values.define(results[0], best := as_load(best) or values.computed(results[0].shape, best))
    if not values.uses[results[1]]:
        return

    def coordinate(strides: Sequence[int]) -> Expression:
        image = Access(None, (*[0] * windows.leading, *strides))
        return converted(windows.over(image._replace(offset=-windows.shift(image))).access, torch.int32)

    sizes = windows.image[windows.leading :]
    is_best, position = apply("eq", element, with_dims(best, dims)), coordinate(contiguous_strides(sizes))
    for dim in range(len(sizes)) if windows.padded != windows.image else ():  # padding is never picked
        is_best = apply("bitwise_and", is_best, apply("ge", coordinate([int(d == dim) for d in range(len(sizes))]), 0))
    # torch picks the first maximum, or the last NaN, whose position is inverted here to make it the least.
    rank = apply("where", is_best, position, math.prod(windows.padded[windows.leading :]))
    rank = apply("where", apply("ne", element, element), apply("bitwise_not", position), rank)
    least = _reduce(values, "min", shape, rank, reduced)
    least = as_load(least) or values.computed(results[1].shape, least)
    found = apply("where", apply("lt", least, 0), apply("bitwise_not", least), least)
    values.define(results[1], converted(found, torch.int64))


@_rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), gradient, ndim = results, given["grad_output"], 2 if "2d" in name else 3
    _only_if(_has_elements(gradient))
    whole, size = _filled(values, result.shape, 0, result.dtype), math.prod(result.shape[-ndim:])
    position = _lookup(values, given["indices"], lambda each: each, 1, size, wraps=False)
    target = _looking_up(restrided(whole, [*whole.strides[:-ndim], *[0] * ndim]), position, size, 1)
    values.store(gradient.shape, target, apply("add", target, values.read(gradient)), collides=True)
    values.define(result, whole)


@_rule(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward"
)
def _average_pool(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    (result,), gradient = results, given.get("grad_output")
    pooled = result.shape if gradient is None else gradient.shape
    windows, dims = _pooling_windows(name, given, pooled)
    reduced = [d for d, x in enumerate(dims) if x is None]
    count: Expression | float = given.get("divisor_override") or math.prod(windows.kernel)
    if windows.padded != windows.image and not given.get("divisor_override"):
        _only_if(not (given["ceil_mode"] and given["count_include_pad"]))
        if not given["count_include_pad"]:  # pooling an image of ones counts the elements of each window
            flat = _Windows(given, windows.image[windows.leading :], windows.kernel, windows.places)
            ones = _filled(values, flat.padded, 0, result.dtype)
            values.store(
                flat.image, restrided(ones, ones.strides, flat.shift(ones)), Constant(1, ones.dtype), updates=True
            )
            each, shape = flat.over(ones)
            count = with_dims(
                _reduce(values, "sum", shape, each, range(len(reduced))),
                [*[None] * windows.leading, *range(len(reduced))],
            )
    if gradient is None:
        element, shape = windows.of(values, given["self"], 0)
        values.define(result, apply("div", _reduce(values, "sum", shape, element, reduced), count))
    else:
        share = values.computed(pooled, apply("div", values.read(gradient), count))
        values.define(result, windows.summed(values, with_dims(share, dims)))


# Routines: the functions of routines.h

#: Longer rows, and larger matrices, go to torch's kernels.
_LONGEST_SORT, _LARGEST_MATRIX, _LARGEST_SOLVE = 1 << 13, 128, 1 << 22


def _call(
    values: Values, name: str, options: Sequence[int], targets: list[_Array], loads: list[_Array], cost: int
) -> None:
    """Append a routine. The last two dims of each array are a matrix, and the others are broadcast."""
    arrays, batch = targets + loads, targets[0].shape[:-2]
    accesses = []
    for i, (access, shape) in enumerate(arrays):
        own = [0 if size == 1 else stride for size, stride in zip(shape, access.strides, strict=True)]
        leading = [0] * (len(batch) + 2 - len(shape)) + own[:-2]
        accesses.append(restrided(access, [*leading, *[0, 0] * i, *own[-2:], *[0, 0] * (len(arrays) - i - 1)]))
    shape = (*batch, *[size for array in arrays for size in array.shape[-2:]])
    routine = Routine(name, tuple(map(int, options)), shape, accesses[: len(targets)], accesses[len(targets) :], cost)
    values.statements.append(routine)


def _along(array: _Array, dim: int) -> _Array:
    """An array as a batch of columns that run along `dim`."""
    dim %= len(array.shape)
    return array.permuted([*[d for d in range(len(array.shape)) if d != dim], dim]).column


@_rule("cumsum cumprod logcumsumexp cummax cummin")
def _cumulative(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    source, dim = given["self"], given["dim"]
    _only_if(_has_elements(source) and results[0].dtype != torch.bool)
    value = converted(values.read(source), results[0].dtype)
    column = _along(_Array(as_load(value) or values.computed(source.shape, value), source.shape), dim)
    targets = [_along(_allocated(values, result), dim) for result in results]
    _call(values, name, [], targets, [column], source.shape[dim] * (80 if name == "logcumsumexp" else 3))


@_rule("sort topk kthvalue median")
def _sort(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    """Each of these is a stretch of the sorted column."""
    source, dim = given["self"], given.get("dim", 0)
    _only_if(_has_elements(source) and (len(results) == 2 or len(source.shape) == 1))
    size, column = source.shape[dim], _along(_loaded(values, source), dim)
    _only_if(size <= _LONGEST_SORT and 0 not in results[0].shape)
    _only_if(name != "kthvalue" or not values.uses[results[1]])  # among equal elements, torch has its own choice
    targets = [_allocated(values, result) for result in results]
    targets += [_Array(Block(torch.int64, 1).laid_out(()), ())] * (len(results) == 1)
    targets = [_along(each, dim) if len(each.shape) == len(source.shape) else each.column.column for each in targets]
    first = {"kthvalue": given.get("k", 1) - 1, "median": (size - 1) // 2}.get(name, 0)
    if name == "topk":
        _call(values, name, [given["largest"], given["sorted"]], targets, [column], 6 * size)
    else:
        _call(values, "sort", [given.get("descending", False), first, name == "median"], targets, [column], 20 * size)


@_rule("searchsorted bucketize")
def _search(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    sequence, wanted = given.get("sorted_sequence") or given["boundaries"], given["self"]
    _only_if(isinstance(wanted, View) and wanted.dtype == sequence.dtype and given.get("sorter") is None)
    _only_if(_has_elements(sequence) and 0 not in wanted.shape and sequence.shape[-1] < 1 << 30)
    target, queries = [
        each if each.shape else each.column for each in (_allocated(values, results[0]), _loaded(values, wanted))
    ]
    options, cost = (
        [given["right"] or given.get("side") == "right"],
        queries.shape[-1] * 2 * sequence.shape[-1].bit_length(),
    )
    _call(values, "search", options, [target.column], [_loaded(values, sequence).column, queries.column], cost)


def _small_matrices(values: Values, view: View) -> _Array:
    _only_if(_has_elements(view) and view.dtype.is_floating_point)
    _only_if(view.shape[-1] == view.shape[-2] <= _LARGEST_MATRIX)
    return _loaded(values, view)


def _scratch(shape: Shape, dtype: torch.dtype) -> _Array:
    return _Array(Block(dtype, math.prod(shape)).laid_out(shape), shape)


def _require_success(values: Values, info: _Array, who: str) -> None:
    problem = "is not positive-definite" if "cholesky" in who else "is singular"
    require(values, info.shape, apply("eq", info.access, 0), torch.linalg.LinAlgError, f"{who}: the matrix {problem}")


@_rule("_linalg_check_errors")
def _check_errors(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    _only_if(any(word in given["api_name"] for word in ("cholesky", "solve", "inv")))
    _require_success(values, _loaded(values, given["info"]), given["api_name"])


@functools.cache
def _factors_the_transpose(name: str, is_contiguous: bool) -> bool:
    """Whether the LU factors that an operation returns are those of the transpose, which depends on torch's version."""
    with _torch.outside_modes(), _torch.plain_kernels():
        matrix = torch.tensor([[4.0, 1.0], [2.0, 3.0]], device="cpu")
        matrix = matrix if is_contiguous else matrix.T.contiguous().T
        returned = getattr(torch.ops.aten, name)(*[matrix] * (2 if "solve" in name else 1))
        return bool(returned[{"_linalg_slogdet": 2}.get(name, 1)][0, 1] == 2)


def _factor(
    values: Values, name: str, given: Arguments, outputs: Sequence[Buffer | None]
) -> tuple[_Array, _Array, bool]:
    """Fill the LU factors, the pivots and the info, where `None` is scratch. Gives two, and if A was turned."""
    view = given["A"]
    matrix, batch = _small_matrices(values, view), view.shape[:-2]
    layouts = [(view.shape, view.dtype), (view.shape[:-1], torch.int32), (batch, torch.int32)]
    lu, pivots, info = [
        _scratch(*like) if x is None else _allocated(values, x) for x, like in zip(outputs, layouts, strict=True)
    ]
    is_contiguous = all(
        n == 1 or a == b for n, a, b in zip(view.shape, view.strides, contiguous_strides(view.shape), strict=True)
    )
    is_turned = name.startswith("_") and _factors_the_transpose(name, is_contiguous)
    targets = [lu, pivots.column, info.column.column]
    _call(values, "lu_factor", [], targets, [matrix.turned if is_turned else matrix], 20 + view.shape[-1] ** 3)
    if given.get("check_errors"):
        _require_success(values, info, name)
    return lu, pivots.column, is_turned


def _solve(values: Values, name: str, options: Sequence[int], target: _Array, *loads: _Array) -> None:
    work = target.shape[-2] ** 2 * target.shape[-1]
    _only_if(work <= _LARGEST_SOLVE and 0 not in target.shape)
    _call(values, name, options, [target], list(loads), 20 + 2 * work)


def _identity(values: Values, matrices: View) -> _Array:
    shape = matrices.shape[-2:]
    return _Array(values.computed(shape, converted(apply("eq", Access(None, (-1, 1)), 0), matrices.dtype)), shape)


@_rule("linalg_lu_factor_ex")
def _lu_factor(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    _factor(values, name, given, results)


@_rule("_linalg_solve_ex")
def _solve_system(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    lu, pivots, is_turned = _factor(values, name, given, results[1:])
    x, b = _allocated(values, results[0]), _loaded(values, given["B"])
    if len(b.shape) == 1 or b.shape == lu.shape[:-1]:
        x, b = x.column, b.column
    x, b = (x, b) if given["left"] else (x.turned, b.turned)
    _solve(values, "lu_solve", [is_turned == given["left"]], x, lu, pivots, b)


@_rule("linalg_lu_solve")
def _lu_solve(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    lu, pivots = _small_matrices(values, given["LU"]), _loaded(values, given["pivots"])
    valid = apply("bitwise_and", apply("ge", pivots.access, 1), apply("le", pivots.access, lu.shape[-1]))
    require(values, pivots.shape, valid, RuntimeError, "a pivot that was given to lu_solve is out of range")
    x, b = _allocated(values, results[0]), _loaded(values, given["B"])
    x, b = (x, b) if given["left"] else (x.turned, b.turned)
    _solve(values, "lu_solve", [given["adjoint"] == given["left"]], x, lu, pivots.column, b)


@_rule("linalg_inv_ex")
def _inverse(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    lu, pivots, _ = _factor(values, name, given, [None, None, results[1]])
    _solve(values, "lu_solve", [False], _allocated(values, results[0]), lu, pivots, _identity(values, given["A"]))


@_rule("_linalg_det _linalg_slogdet")
def _determinant(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    lu, pivots, _ = _factor(values, name, given, [*results[-2:], None])
    targets = [_allocated(values, result).column.column for result in results[:-2]]
    _call(values, name.removeprefix("_linalg_"), [], targets, [lu, pivots], 30 * lu.shape[-1])


@_rule("linalg_solve_triangular")
def _solve_triangular(values: Values, _: str, given: Arguments, results: list[Buffer]) -> None:
    arrays = [_allocated(values, results[0]), _small_matrices(values, given["self"]), _loaded(values, given["B"])]
    options = [given["upper"] == given["left"], given["unitriangular"]]
    _solve(values, "triangular_solve", options, *[each if given["left"] else each.turned for each in arrays])


@_rule("linalg_cholesky_ex")
def _cholesky(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    matrix, (factor, info) = _small_matrices(values, given["self"]), [_allocated(values, each) for each in results]
    factor, matrix = (factor.turned, matrix.turned) if given["upper"] else (factor, matrix)
    _call(values, "cholesky", [], [factor, info.column.column], [matrix], 30 + matrix.shape[-1] ** 3 // 2)
    if given["check_errors"]:
        _require_success(values, info, name)


@_rule("cholesky_solve cholesky_inverse")
def _cholesky_solve(values: Values, name: str, given: Arguments, results: list[Buffer]) -> None:
    factor, x = _small_matrices(values, given.get("input2") or given["self"]), _allocated(values, results[0])
    if name == "cholesky_inverse":
        *batch, row, column = factor.access.strides
        diagonal = restrided(factor.access, [*batch, row + column])
        problem = torch.linalg.LinAlgError, f"{name}: the matrix is singular"
        require(values, factor.shape[:-1], apply("ne", diagonal, 0), *problem)
    known = _loaded(values, given["self"]) if name == "cholesky_solve" else _identity(values, given["self"])
    lower, halfway = factor.turned if given["upper"] else factor, _scratch(x.shape, results[0].dtype)
    _solve(values, "triangular_solve", [False, False], halfway, lower, known)
    _solve(values, "triangular_solve", [True, False], x, lower.turned, halfway)
