"""Lowering reductions and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc.backends.cpu.pointwise import converted, literal
from tdfunc.backends.cpu.statements import Access, Block, Expression, Formula, Kernel, Product, Store, with_dims
from tdfunc.backends.cpu.values import Values
from tdfunc.graph.steps import Buffer, Call, View, contiguous_strides
from tdfunc.typing import Shape

#: The kind of kernel that each operation needs. Booleans are reduced as integers.
_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min", "any": "max", "all": "min"}
_REDUCTIONS |= {"max": "max", "min": "min"}
#: About how many float32 numbers a vector register holds. It only guides the choice between two right ways.
_LANES = 8


def _reduce(values: Values, kind: str, shape: Shape, value: Expression, dims: Sequence[int]) -> Expression:
    """The expression, for the dims that remain, of a reduction over `dims`."""
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    if all(shape[dim] == 1 for dim in dims):
        return with_dims(value, kept)
    sizes = tuple([shape[dim] for dim in kept])
    result = Block(value.dtype, math.prod(sizes)).laid_out(sizes)
    target = Access(result.block, tuple([result.strides[kept.index(d)] if d in kept else 0 for d in range(len(shape))]))
    values.statements.append(Kernel(shape, [Store(target, value)], values.origin, kind))
    return result


def lower_check(values: Values, valid: View) -> None:
    """Lower `operations.require_true`."""
    if 0 not in valid.shape:
        value = Formula("td::require({0}, failed)", torch.int32, (converted(values.read(valid), torch.bool),))
        target = Access(Block(torch.int32, 1), (0,) * len(valid.shape))
        values.statements.append(Kernel(valid.shape, [Store(target, value)], values.origin, "sum"))


def lower_reduction(values: Values, name: str, given: dict[str, Any], result: Buffer) -> bool:
    """Lower an operation if it is a reduction or a matrix product, and say whether it was."""
    if name in ("mm", "bmm") and result.dtype.is_floating_point and 0 not in given["self"].shape + given["mat2"].shape:
        _product(values, given["self"], given["mat2"], result)
        return True
    source, dims = given.get("self"), given.get("dim")
    if name not in _REDUCTIONS or source is None or 0 in source.shape or "other" in given:
        return False
    ndim, dims = len(source.shape), [dims] if isinstance(dims, int) else dims
    if dims is not None and not dims and name in ("any", "all"):
        return False
    dims = [dim % ndim for dim in dims] if dims and ndim else list(range(ndim))
    value = converted(values.read(source), torch.bool if name in ("any", "all") else result.dtype)
    value = converted(value, torch.int32) if value.dtype == torch.bool else value
    value = converted(_reduce(values, _REDUCTIONS[name], source.shape, value, dims), result.dtype)
    if name == "mean":
        count = math.prod([source.shape[dim] for dim in dims])
        value = Formula("{0} / {1}", result.dtype, (value, literal(count, result.dtype)))
    if len(result.shape) == ndim:
        kept = [dim for dim in range(ndim) if dim not in dims]
        value = with_dims(value, [kept.index(dim) if dim in kept else None for dim in range(ndim)])
    values.define(result, value)
    return True


def _with_batch(view: View) -> View:
    return view if len(view.shape) == 3 else View(view.buffer, (1, *view.shape), (0, *view.strides), view.offset)


def _transposed(view: View) -> View:
    (batch, rows, columns), (a, b, c) = view.shape, view.strides
    return View(view.buffer, (batch, columns, rows), (a, c, b), view.offset)


def _product(values: Values, left: View, right: View, result: Buffer) -> None:
    left, right = _with_batch(left), _with_batch(right)
    (batch, rows, depth), columns = left.shape, right.shape[2]
    if min(rows, columns, depth) == 1 or max(rows, columns) < _LANES // 2:  # too narrow for tiles
        shape = (batch, rows, columns, depth)
        factors = [
            values.read(
                View(view.buffer, shape, tuple([0 if d is None else view.strides[d] for d in dims]), view.offset)
            )
            for view, dims in [(left, (0, 1, None, 2)), (right, (0, None, 2, 1))]
        ]
        value = _reduce(values, "sum", shape, Formula("{0} * {1}", result.dtype, tuple(factors)), [3])
    else:
        # The kernel holds runs of columns in its registers. With the factors swapped, it holds runs of rows.
        is_read_by_column = _is_read_by_column(values, result)
        straight = _cost(values, left, right) + batch * rows * columns * is_read_by_column
        swapped = _cost(values, _transposed(right), _transposed(left)) + batch * rows * columns * (
            not is_read_by_column
        )
        if swapped < straight:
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


def _is_fixed_in_loop(values: Values, view: View) -> bool:
    return values.repeats and values.home_of(view.buffer) is not values


def _cost(values: Values, left: View, right: View) -> float:
    """Roughly the cycles of `_tiled`."""
    (batch, rows, depth), columns = left.shape, right.shape[2]
    must_turn = values.load(right).strides[2] != 1 and not _is_fixed_in_loop(values, right)
    return batch * depth * (rows * math.ceil(columns / _LANES) / 2 + must_turn * columns / 2)


def _tiled(values: Values, left: View, right: View) -> Access:
    (batch, rows, depth), columns = left.shape, right.shape[2]
    a, b = values.load(left), values.load(right)
    if b.strides[2] != 1 and _is_fixed_in_loop(values, right):  # turn it once, before the loop
        shape = (batch if b.strides[0] else 1, depth, columns)
        turned = Block(right.dtype, math.prod(shape)).laid_out(shape)
        values.home_of(right.buffer).store(shape, turned, b)
        b = Access(turned.block, (turned.strides[0] if b.strides[0] else 0, *turned.strides[1:]))
    target = Block(left.dtype, batch * rows * columns)
    values.statements.append(Product((batch, rows, columns, depth), a, b, target))
    return target.laid_out((batch, rows, columns))
