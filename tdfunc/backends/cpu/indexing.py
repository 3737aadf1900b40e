"""Lowering the operations that move elements: joins, gathers, scatters and writes into part of a tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from tdfunc.backends.cpu.pointwise import converted, literal
from tdfunc.backends.cpu.statements import Access, Expression, Formula, Lookup, accesses, is_load, restride
from tdfunc.backends.cpu.values import Values, broadcast
from tdfunc.graph.steps import Buffer, View
from tdfunc.typing import Shape

_INDEX_DTYPES = (torch.int64, torch.int32)


def _cat(values: Values, parts: Sequence[View], dim: int, result: Buffer) -> None:
    whole, start = values.allocate(result), 0
    for part in parts:
        if 0 not in part.shape:
            target = Access(whole.block, whole.strides, start * whole.strides[dim])
            values.store(part.shape, target, converted(values.read(part), result.dtype))
            start += part.shape[dim]


def _by_indices(
    values: Values, source: Access, shape: Shape, indices: Sequence[View | None], wraps: bool
) -> tuple[Shape, Access]:
    """The shape of `source[indices]` and the access to its elements, where `None` takes a whole dim."""
    indexed = {dim: index for dim, index in enumerate(indices) if index is not None}
    picked = tuple(torch.broadcast_shapes(*[index.shape for index in indexed.values()]))
    others = [dim for dim in range(len(shape)) if dim not in indexed]
    at = min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0  # where torch puts the picked dims
    before, after = others[:at], others[at:]
    result = (*[shape[dim] for dim in before], *picked, *[shape[dim] for dim in after])
    lookups = []
    for dim, index in indexed.items():
        strides = (0,) * len(before) + broadcast(index, picked).strides + (0,) * len(after)
        position = values.read(View(index.buffer, result, strides, index.offset))
        lookups.append(Lookup(position, shape[dim], source.strides[dim], wraps))
    strides = (*[source.strides[dim] for dim in before], *[0] * len(picked), *[source.strides[dim] for dim in after])
    return result, Access(source.block, strides, source.offset, tuple(lookups))


def _along_dim(values: Values, source: Access, shape: Shape, dim: int, index: View) -> tuple[Shape, Access]:
    """The same for `gather`, whose index has an entry for each element of the result."""
    strides = tuple([0 if d == dim else stride for d, stride in enumerate(source.strides)])
    lookup = Lookup(values.read(index), shape[dim], source.strides[dim], False)
    return index.shape, Access(source.block, strides, source.offset, (lookup,))


def _picked(values: Values, name: str, given: dict[str, Any], source: Access, shape: Shape) -> tuple[Shape, Access]:
    if name in ("index", "index_put"):
        return _by_indices(values, source, shape, given["indices"], wraps=True)
    if name == "embedding":
        return _by_indices(values, source, shape, [given["indices"]], wraps=False)
    dim, index = given["dim"] % len(shape), given["index"]
    if name in ("index_select", "index_add", "index_copy"):
        index = index if index.shape else broadcast(index, (1,))
        return _by_indices(values, source, shape, [*[None] * dim, index], wraps=False)
    return _along_dim(values, source, shape, dim, index)


def _is_supported(name: str, given: dict[str, Any], source: View) -> bool:
    """Masks, empty tensors and the rarer options are left to torch."""
    indices = given.get("indices", given.get("index"))
    indices = [index for index in indices if index is not None] if isinstance(indices, (list, tuple)) else [indices]
    if "gather" in name or "scatter" in name:
        indices = indices * (len(indices[0].shape) == len(source.shape))
    has_elements = bool(source.shape) and 0 not in source.shape
    return has_elements and bool(indices) and all(x.dtype in _INDEX_DTYPES for x in indices) and "reduce" not in given


def _copy_to_update(values: Values, source: View, operands: Sequence[object], result: Buffer) -> Access:
    """Fill `result` with `source`. The operands are computed first, so that `source` may be free to be reused."""
    for operand in operands:
        if isinstance(operand, View) and not is_load(expression := values.read(operand)) and accesses(expression):
            values.in_memory(operand.buffer)
    old = values.read(source)
    values.store(result.shape, whole := values.allocate(result), old)
    return whole


def _scatter(values: Values, name: str, given: dict[str, Any], result: Buffer) -> None:
    new = next(given[key] for key in ("values", "src", "source", "value") if key in given)
    whole = _copy_to_update(values, given["self"], [new, given.get("index"), *given.get("indices", ())], result)
    shape, target = _picked(values, name, given, whole, result.shape)
    if not isinstance(new, View):
        value: Expression = literal(new, result.dtype)
    elif "scatter" in name and new.shape:  # it may be larger than the index
        value = values.read(View(new.buffer, shape, new.strides, new.offset))
    else:
        value = converted(values.read(new, shape), result.dtype)
    if name.endswith("add") or given.get("accumulate"):
        value = Formula("{0} + {1} * {2}", result.dtype, (target, value, literal(given.get("alpha", 1), result.dtype)))
    values.store(shape, target, value, updates=True)


def lower_indexing(values: Values, name: str, given: dict[str, Any], result: Buffer) -> bool:
    """Lower an operation if it is one of these, and say whether it was."""
    first: Any = next(iter(given.values()), None)
    match name:
        case "cat":
            _cat(values, given["tensors"], given["dim"], result)
        case "overwrite":
            whole = _copy_to_update(values, given["whole"], [given["value"]], result)
            value = converted(values.read(given["value"], given["shape"]), result.dtype)
            values.store(given["shape"], Access(whole.block, given["strides"], given["offset"]), value, updates=True)
        case "flip" if result.shape:
            flipped = [dim % len(result.shape) for dim in given["dims"]]

            def reverse(strides: Shape) -> tuple[list[int], int]:
                shift = sum(strides[dim] * (result.shape[dim] - 1) for dim in flipped)
                return [-stride if dim in flipped else stride for dim, stride in enumerate(strides)], shift

            value = restride(values.read(given["self"]), reverse)
            values.store(result.shape, values.allocate(result), value)
        case "index" | "index_select" | "gather" | "embedding" if _is_supported(name, given, first):
            values.define(result, _picked(values, name, given, values.load(first), first.shape)[1])
        case "index_put" | "index_add" | "index_copy" | "scatter" | "scatter_add" if _is_supported(name, given, first):
            _scatter(values, name, given, result)
        case _:
            return False
    return True
