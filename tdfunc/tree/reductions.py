"""Reductions."""

import functools
from typing import Any, Literal, Protocol, Self, TypeVar, overload

import torch
from torch import Tensor

from tdfunc.core.join import stack_nodes
from tdfunc.core.node import Node
from tdfunc.core.reduce import Dims, Op, along_dim, elements_of, over_many_dims, quantile, reduce_node, vector_norm
from tdfunc.typing import Dim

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
        return reduce_node(over_many_dims(bound) if takes_one_dim else bound, self, dim, keepdim, reduce)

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
    values, positions = getattr(torch, f"a{name}"), over_many_dims(getattr(torch, f"arg{name}"))
    with_gradient_to_one = over_many_dims(lambda x, dim: getattr(torch, name)(x, dim).values)

    def method(
        self: Node, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False, return_indices: bool = True
    ) -> Any:
        if dim is None or not return_indices:
            return reduce_node(values, self, dim, keepdim, reduce)
        pair = [reduce_node(op, self, dim, keepdim, reduce) for op in (with_gradient_to_one, positions)]
        return getattr(torch.return_types, name)(pair)

    method.__name__, method.__qualname__ = name, f"Reductions.{name}"
    method.__doc__ = f"`torch.{name}` of each leaf. Given a dim, it returns a pair of `values` and `indices`." + (
        _ARGUMENTS.format("    return_indices: With `False`, give only the values.\n")
    )
    return method


def _running(name: str, tree: Node, dim: Dim, return_indices: bool) -> Any:
    op = getattr(torch, name)
    values = along_dim(lambda x, at: op(x, at).values, tree, dim)
    if not return_indices:
        return values
    return getattr(torch.return_types, name)([values, along_dim(lambda x, at: op(x, at).indices, tree, dim)])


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
        return reduce_node(functools.partial(vector_norm, ord=p, dtype=dtype), self, dim, keepdim, reduce)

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
        return reduce_node(over_many_dims(op), self, dim, keepdim, reduce)

    def logsumexp(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """`torch.logsumexp` of each leaf.

        Args:
            dim: Batch dims, or `"feature"`. As in tensordict, the default is all batch dims, and not the features.
            keepdim: Keep the reduced dims, with size 1.

        Returns:
            A tree with each leaf reduced.
        """
        dims = list(range(len(self._batch))) or None if dim is None else dim
        return reduce_node(torch.logsumexp, self, dims, keepdim, False)

    def softmax(self, dim: Dim, dtype: torch.dtype | None = None) -> Self:
        """`torch.softmax` of each leaf, along a batch dim."""
        return along_dim(lambda x, at: x.softmax(at, dtype), self, dim)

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
            return all(bool(flat.all()) for flat in elements_of(self))
        return reduce_node(torch.all, self, dim, keepdim, reduce)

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
            return any(bool(flat.any()) for flat in elements_of(self))
        return reduce_node(torch.any, self, dim, keepdim, reduce)
