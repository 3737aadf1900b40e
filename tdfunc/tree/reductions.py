"""Reductions: over each leaf, or over all leaves pooled."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, Self, TypeVar, overload

import torch
from torch import Tensor

from tdfunc.core.join import stack_nodes
from tdfunc.core.node import N, Node, names_or_none
from tdfunc.core.numbers import category, wide_enough
from tdfunc.core.pairwise import by_block
from tdfunc.core.traverse import by_key, numeric_leaves, with_entries
from tdfunc.errors import MismatchError, blame
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry, is_passed_over
from tdfunc.leaves.ragged import Ragged, is_dense, is_jagged, jagged_to_ragged
from tdfunc.typing import Dim

Dims = int | str | Sequence[int | str] | None
#: Takes a tensor, `dim` and `keepdim`.
Op = Callable[..., Tensor]


def _elements_of(entry: Any) -> list[Tensor]:
    """All numbers in an entry, as flat tensors."""
    if isinstance(entry, Node):
        return [flat for leaf in numeric_leaves(entry).values() for flat in _elements_of(leaf)]
    if isinstance(entry, Ragged):
        return [flat for group in entry._groups() for flat in _elements_of(entry._group(group))]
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
        return op(torch.cat(wide_enough(_elements_of(node._data[key]))), dim=[0], keepdim=False)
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
        return op(torch.cat(wide_enough(_elements_of(node))), dim=[0], keepdim=False)
    n = len(node._batch)
    if any([isinstance(jagged_to_ragged(leaf, node._batch), Ragged) for leaf in leaves]):
        raise MismatchError("with a dim, reduce=True needs dense leaves. Call to_padded_tensor() first.")
    if not isinstance(dims, list):
        return op(torch.cat(wide_enough([_features(leaf, n) for leaf in leaves]), n), dim=[n], keepdim=keepdim)
    if any([leaf.shape != leaves[0].shape for leaf in leaves]):
        raise MismatchError('over a batch dim, reduce=True needs leaves of one shape. Reduce dim="feature" first.')
    return op(torch.cat(wide_enough(leaves), dims[0]), dim=dims, keepdim=keepdim)


def _reduce_node(op: Op, node: Node, dim: Dims, keepdim: bool, reduce: bool) -> Any:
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


def _over_many_dims(op: Op) -> Op:
    """Let a reduction that takes one dim, such as `torch.prod`, take a list of them."""

    def reduction(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
        merged = x.movedim(dim, list(range(len(dim)))).flatten(0, len(dim) - 1)
        out = op(merged, dim=0)
        return out.reshape([1 if d in dim else size for d, size in enumerate(x.shape)]) if keepdim else out

    return reduction


def _along_dim(op: Callable[[Tensor, int], Tensor], node: N, dim: int | str) -> N:
    """Apply an operation that keeps shapes, such as a softmax, along one batch dim of every tensor."""
    at = node._dim(dim)

    def apply(entry: Any) -> Any:
        if isinstance(entry, Node):
            return _along_dim(op, entry, at)
        if is_passed_over(entry):
            return entry.clone()
        if not is_dense(entry):
            raise MismatchError("ragged rows cannot be combined along a batch dim. Call to_padded_tensor() first.")
        return op(entry, at)

    return with_entries(node, by_key(node._data, apply))


# The methods.

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Bound(Protocol[T_co]):
    @overload
    def __call__(self, dim: Dims = None, keepdim: bool = False, *, reduce: Literal[True], **options: Any) -> Tensor: ...
    @overload
    def __call__(self, dim: Dims = None, keepdim: bool = False, **options: Any) -> T_co: ...


class _Reduction(Protocol):
    def __get__(self, instance: T, owner: type) -> _Bound[T]: ...


_ARGUMENTS = """

Args:
    dim: Batch dims, by position or name; `"feature"` for the dims that follow the batch; or `None` for everything.
    keepdim: Keep the reduced dims, with size 1.
    reduce: Pool all leaves, in a dtype that is wide enough for each.
{}
Returns:
    A tree with each leaf reduced, or with `reduce=True` one tensor. A reduction over the batch keeps constants and
    leaves columns out.
"""


def _reduction(name: str, takes_one_dim: bool = False) -> _Reduction:
    op = getattr(torch, name)

    def method(self: Node, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False, **options: Any) -> Any:
        bound: Op = functools.partial(op, **options)
        return _reduce_node(_over_many_dims(bound) if takes_one_dim else bound, self, dim, keepdim, reduce)

    method.__name__, method.__qualname__ = name, f"Reductions.{name}"
    method.__doc__ = f"`torch.{name}` of each leaf." + _ARGUMENTS.format("    options: Further keywords for torch.\n")
    return method


class _BoundExtreme(Protocol[T_co]):
    @overload
    def __call__(self, *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def __call__(self) -> T_co: ...
    @overload
    def __call__(self, dim: Dim, keepdim: bool = False, *, return_indices: Literal[False]) -> T_co: ...
    @overload
    def __call__(
        self, dim: Dim, keepdim: bool = False, *, reduce: bool = False, return_indices: bool = True
    ) -> Any: ...


class _Extreme(Protocol):
    def __get__(self, instance: T, owner: type) -> _BoundExtreme[T]: ...


def _extreme(name: str) -> _Extreme:
    values, positions = getattr(torch, f"a{name}"), _over_many_dims(getattr(torch, f"arg{name}"))
    with_gradient_to_one = _over_many_dims(lambda x, dim: getattr(torch, name)(x, dim).values)

    def method(
        self: Node, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False, return_indices: bool = True
    ) -> Any:
        if dim is None or not return_indices:
            return _reduce_node(values, self, dim, keepdim, reduce)
        pair = [_reduce_node(op, self, dim, keepdim, reduce) for op in (with_gradient_to_one, positions)]
        return getattr(torch.return_types, name)(pair)

    method.__name__, method.__qualname__ = name, f"Reductions.{name}"
    method.__doc__ = f"`torch.{name}` of each leaf. Given a dim, it returns a pair of `values` and `indices`." + (
        _ARGUMENTS.format("    return_indices: With `False`, give only the values.\n")
    )
    return method


def _running(name: str, tree: Node, dim: Dim, return_indices: bool) -> Any:
    op = getattr(torch, name)
    values = _along_dim(lambda x, at: op(x, at).values, tree, dim)
    if not return_indices:
        return values
    return getattr(torch.return_types, name)([values, _along_dim(lambda x, at: op(x, at).indices, tree, dim)])


class Reductions(Node):
    """Reductions act on each leaf: over everything, over batch dims, or over the dims that follow the batch."""

    sum = _reduction("sum")
    nansum = _reduction("nansum")
    mean = _reduction("mean")
    nanmean = _reduction("nanmean")
    prod = _reduction("prod", takes_one_dim=True)
    std = _reduction("std")
    var = _reduction("var")
    amin = _reduction("amin")
    amax = _reduction("amax")
    min = _extreme("min")
    max = _extreme("max")

    @overload
    def norm(
        self,
        p: float = 2,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[True],
    ) -> Tensor: ...
    @overload
    def norm(
        self,
        p: float = 2,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: Literal[False] = False,
    ) -> Self: ...
    def norm(
        self,
        p: float = 2,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        reduce: bool = False,
    ) -> Self | Tensor:
        """The vector norm of each leaf, or of all together.

        >>> tdfunc.freeze({"a": [3.0, 0.0], "b": [4.0, 1.0]}, [2]).norm(dim="feature", reduce=True)
        tensor([5., 1.])

        Args:
            p: The order of the norm.
            dim: Batch dims; `"feature"` for the dims that follow the batch; or `None` for everything.
            keepdim: Keep the reduced dims, with size 1.
            dtype: The dtype to compute in.
            reduce: Pool all leaves.

        Returns:
            A tree of norms, or with `reduce=True` one tensor.
        """
        return _reduce_node(functools.partial(vector_norm, ord=p, dtype=dtype), self, dim, keepdim, reduce)

    def quantile(
        self,
        q: float | Tensor,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        interpolation: Literal["linear", "lower", "higher", "midpoint", "nearest"] = "linear",
        reduce: bool = False,
    ) -> Any:
        """`torch.quantile` of each leaf.

        Args:
            q: A fraction, or a tensor with several, which become a new first dim.
            dim: Batch dims; `"feature"` for the dims that follow the batch; or `None` for everything.
            keepdim: Keep the reduced dims, with size 1.
            interpolation: What to take between two elements.
            reduce: Pool all leaves.

        Returns:
            A tree of quantiles, or with `reduce=True` one tensor.
        """
        if isinstance(q, Tensor) and q.ndim:
            results = [self.quantile(one, dim, keepdim, interpolation=interpolation, reduce=reduce) for one in q]
            return torch.stack(results) if reduce else stack_nodes(results)
        op = functools.partial(quantile, q=q, interpolation=interpolation)
        return _reduce_node(_over_many_dims(op), self, dim, keepdim, reduce)

    def logsumexp(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """`torch.logsumexp` of each leaf.

        Args:
            dim: Batch dims, or `"feature"`. As in tensordict, the default is all batch dims, and not the features.
            keepdim: Keep the reduced dims, with size 1.

        Returns:
            A tree with each leaf reduced.
        """
        dims = list(range(len(self._batch))) or None if dim is None else dim
        return _reduce_node(torch.logsumexp, self, dims, keepdim, False)

    def softmax(self, dim: Dim, dtype: torch.dtype | None = None) -> Self:
        """`torch.softmax` of each leaf, along a batch dim."""
        return _along_dim(lambda x, at: x.softmax(at, dtype), self, dim)

    def cummax(self, dim: Dim, *, return_indices: bool = True) -> Any:
        """`torch.cummax` of each leaf.

        Args:
            dim: A batch dim.
            return_indices: With `False`, give only the values.

        Returns:
            A pair of trees, `values` and `indices`.
        """
        return _running("cummax", self, dim, return_indices)

    def cummin(self, dim: Dim, *, return_indices: bool = True) -> Any:
        """`torch.cummin` of each leaf.

        Args:
            dim: A batch dim.
            return_indices: With `False`, give only the values.

        Returns:
            A pair of trees, `values` and `indices`.
        """
        return _running("cummin", self, dim, return_indices)

    @overload
    def all(self) -> bool: ...
    @overload
    def all(self, dim: Dims = None, keepdim: bool = False, *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def all(self, dim: Dims = None, keepdim: bool = False, *, reduce: Literal[False] = False) -> Self: ...
    def all(self, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False) -> bool | Self | Tensor:
        """Whether every element of every tensor is true.

        Args:
            dim: Batch dims; `"feature"` for the dims that follow the batch; or `None` for everything.
            keepdim: Keep the reduced dims, with size 1.
            reduce: Pool all leaves.

        Returns:
            Without arguments, a Python bool. Otherwise a tree, or with `reduce=True` one tensor, as `sum` gives.
        """
        if dim is None and not keepdim and not reduce:
            return all(bool(flat.all()) for flat in _elements_of(self))
        return _reduce_node(torch.all, self, dim, keepdim, reduce)

    @overload
    def any(self) -> bool: ...
    @overload
    def any(self, dim: Dims = None, keepdim: bool = False, *, reduce: Literal[True]) -> Tensor: ...
    @overload
    def any(self, dim: Dims = None, keepdim: bool = False, *, reduce: Literal[False] = False) -> Self: ...
    def any(self, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False) -> bool | Self | Tensor:
        """Whether any element of any tensor is true.

        Args:
            dim: Batch dims; `"feature"` for the dims that follow the batch; or `None` for everything.
            keepdim: Keep the reduced dims, with size 1.
            reduce: Pool all leaves.

        Returns:
            Without arguments, a Python bool. Otherwise a tree, or with `reduce=True` one tensor, as `sum` gives.
        """
        if dim is None and not keepdim and not reduce:
            return any(bool(flat.any()) for flat in _elements_of(self))
        return _reduce_node(torch.any, self, dim, keepdim, reduce)
