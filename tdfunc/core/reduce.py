"""The walks behind reductions: over each leaf, or over all leaves pooled."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.node import N, Node, names_or_none
from tdfunc.core.numbers import category, wide_enough
from tdfunc.core.pairwise import by_block
from tdfunc.core.traverse import numeric_leaves
from tdfunc.errors import MismatchError, blame
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, is_passed_over
from tdfunc.leaves.ragged import Ragged, is_dense, is_jagged, jagged_to_ragged

Dims = int | str | Sequence[int | str] | None
#: Takes a tensor, `dim` and `keepdim`.
Op = Callable[..., Tensor]


def elements_of(entry: Any) -> list[Tensor]:
    """All numbers in an entry, as flat tensors."""
    if isinstance(entry, Node):
        return [flat for leaf in numeric_leaves(entry).values() for flat in elements_of(leaf)]
    if isinstance(entry, Ragged):
        return [flat for group in entry._groups() for flat in elements_of(entry._group(group))]
    if is_jagged(entry):
        return [row.flatten() for row in entry.unbind()]
    return [] if entry is None or isinstance(entry, Entry) else [entry.flatten()]


def _features(x: Tensor, n: int) -> Tensor:
    return x.flatten(n) if x.ndim > n else x.unsqueeze(n)


def _per_leaf(op: Op, node: Node, dims: list[int] | str | None, keepdim: bool) -> Node:
    """`dims` are batch dims, or "feature", or `None` for everything."""
    n = len(node._batch)
    data: dict[str, Any] = {}
    for key, value in node._data.items():
        try:
            if isinstance(value, Node):
                data[key] = _per_leaf(op, value, dims, keepdim)
            elif is_passed_over(value):
                if dims == "feature" or isinstance(value, Constant):
                    data[key] = value._map(lambda x: x)
            elif isinstance(jagged_to_ragged(value, node._batch), Ragged):
                data[key] = _ragged(op, node, key, dims)
            elif isinstance(dims, list):
                data[key] = op(value, dim=dims, keepdim=keepdim)
            else:
                lead = n if dims else 0
                out = op(_features(value, lead), dim=[lead], keepdim=False)
                data[key] = out[(...,) + (None,) * (value.ndim - lead)] if keepdim else out
        except Exception as error:
            blame(error, key)
            raise
    gone = [] if dims == "feature" else range(n) if dims is None else dims
    kept = [d for d in range(n) if keepdim or d not in gone]
    batch = tuple([1 if d in gone else node._batch[d] for d in kept])
    return node._like(data, batch, node._names and names_or_none([node._names[d] for d in kept]))


def _ragged(op: Op, node: Node, key: str, dims: list[int] | str | None) -> Tensor:
    if dims is None:
        return op(torch.cat(wide_enough(elements_of(node._data[key]))), dim=[0], keepdim=False)
    if dims != "feature":
        raise MismatchError('ragged rows reduce over everything or over dim="feature". Call to_padded_tensor() first.')
    leaf = copy.copy(jagged_to_ragged(node._data[key], node._batch))
    leaf._jagged = 0  # the reduced rows are not jagged
    holder = node._like({key: leaf}, node._batch, None)
    return by_block(lambda parts: _per_leaf(op, parts[0], dims, False), holder, key, [holder])._dense()


def _across_leaves(op: Op, node: Node, dims: list[int] | str | None, keepdim: bool) -> Tensor:
    """One tensor, from all leaves laid end to end along the reduced dims."""
    leaves = list(numeric_leaves(node).values())
    if not leaves:
        raise ValueError("reduce=True needs a tree with at least one tensor.")
    if dims is None:
        return op(torch.cat(wide_enough(elements_of(node))), dim=[0], keepdim=False)
    n = len(node._batch)
    if any([isinstance(jagged_to_ragged(leaf, node._batch), Ragged) for leaf in leaves]):
        raise MismatchError("with a dim, reduce=True needs dense leaves. Call to_padded_tensor() first.")
    if not isinstance(dims, list):
        return op(torch.cat(wide_enough([_features(leaf, n) for leaf in leaves]), n), dim=[n], keepdim=keepdim)
    if any([leaf.shape != leaves[0].shape for leaf in leaves]):
        raise MismatchError('over a batch dim, reduce=True needs leaves of one shape. Reduce dim="feature" first.')
    return op(torch.cat(wide_enough(leaves), dims[0]), dim=dims, keepdim=keepdim)


def reduce_node(op: Op, node: Node, dim: Dims, keepdim: bool, reduce: bool) -> Any:
    """Apply a reduction over everything, over batch dims, or over `"feature"`; with `reduce`, to the pooled leaves."""
    dims: Any = dim
    if dim is not None and dim != "feature":
        dims = [node._dim(d) for d in (dim if isinstance(dim, (list, tuple)) else [dim])]  # type: ignore[arg-type]
        if not dims:
            raise ValueError("dim is empty. To reduce over everything, leave it out.")
    return _across_leaves(op, node, dims, keepdim) if reduce else _per_leaf(op, node, dims, keepdim)


#: Over up to this many elements, the error of a running sum in float32 stays in its last digits.
_SHORT_SUM = 1024


def vector_norm(
    x: Tensor, ord: float = 2, *, dim: Sequence[int], keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.linalg.vector_norm`. On the CPU that loses a percent over millions of terms, so those add in doubles."""
    given = x.dtype if dtype is None else dtype
    if category(given) < 2 or not x.is_cpu or math.isinf(ord) or math.prod([x.shape[d] for d in dim]) <= _SHORT_SUM:
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)
    wide = torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=torch.promote_types(given, torch.float64))
    return wide.to(x.new_empty(0, dtype=given).real.dtype)


#: `torch.quantile` refuses to sort more elements than this.
_MAX_SORTED = 1 << 24


def quantile(x: Tensor, dim: int, q: float | Tensor, interpolation: str) -> Tensor:
    """`torch.quantile` for one fraction, for any number of elements and any floating-point dtype."""
    if x.is_floating_point() and x.dtype.itemsize < 4:
        return quantile(x.float(), dim, q, interpolation).to(x.dtype)
    if x.shape[dim] <= _MAX_SORTED:
        return x.quantile(q.to(x) if isinstance(q, Tensor) else q, dim, interpolation=interpolation)
    x.narrow(dim, 0, 1).quantile(float(q), dim, interpolation=interpolation)  # checks the arguments
    rank = float(q) * (x.shape[dim] - 1)
    rank = {"lower": math.floor(rank), "higher": math.ceil(rank), "nearest": round(rank)}.get(interpolation, rank)
    result = x.kthvalue(math.floor(rank) + 1, dim).values
    if rank % 1:
        above = x.kthvalue(math.ceil(rank) + 1, dim).values
        result = result.lerp(above, 0.5 if interpolation == "midpoint" else rank % 1)
    return result.masked_fill(x.isnan().any(dim), math.nan)


def over_many_dims(op: Op) -> Op:
    """Let a reduction that takes one dim, such as `torch.prod`, take a list of them."""

    def reduction(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
        merged = x.movedim(dim, list(range(len(dim)))).flatten(0, len(dim) - 1)
        out = op(merged, dim=0)
        return out.reshape([1 if d in dim else size for d, size in enumerate(x.shape)]) if keepdim else out

    return reduction


def along_dim(op: Callable[[Tensor, int], Tensor], node: N, dim: int | str) -> N:
    """Apply an operation that keeps shapes, such as a softmax, along one batch dim of every tensor."""
    at = node._dim(dim)
    data: dict[str, Any] = {}
    for key, value in node._data.items():
        try:
            if isinstance(value, Node):
                data[key] = along_dim(op, value, at)
            elif is_passed_over(value):
                data[key] = value.clone()
            elif is_dense(value):
                data[key] = op(value, at)
            else:
                raise MismatchError("ragged rows cannot be combined along a batch dim. Call to_padded_tensor() first.")
        except Exception as error:
            blame(error, key)
            raise
    return node._like(data, node._batch, node._names)
