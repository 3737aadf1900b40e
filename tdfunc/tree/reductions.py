"""Reductions."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

import torch
from torch import Tensor

from tdfunc.core.node import Node, names_or_none
from tdfunc.core.numbers import wide_enough
from tdfunc.core.pairwise import by_block
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError, blame
from tdfunc.leaves.base import Entry
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged, is_jagged, jagged_to_ragged

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Dims = int | str | Sequence[int | str] | None
#: Takes a tensor, `dim` and `keepdim`.
Op = Callable[..., Tensor]


class _Bound(Protocol[T_co]):
    @overload
    def __call__(self, dim: Dims = None, keepdim: bool = False, *, reduce: Literal[True], **options: Any) -> Tensor: ...
    @overload
    def __call__(self, dim: Dims = None, keepdim: bool = False, **options: Any) -> T_co: ...


class _Reduction(Protocol):
    def __get__(self, instance: T, owner: type) -> _Bound[T]: ...


def _elements(entry: Any) -> list[Tensor]:
    """All numbers in an entry, as flat tensors."""
    if isinstance(entry, Node):
        return [flat for _, leaf in walk(entry) for flat in _elements(leaf)]
    if isinstance(entry, Ragged):
        return [flat for group in entry._groups() for flat in _elements(entry._group(group))]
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
            elif isinstance(value, (Constant, Column)):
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
        return op(torch.cat(wide_enough(_elements(node._data[key]))), dim=[0], keepdim=False)
    if dims != "feature":
        raise MismatchError('ragged rows reduce over everything or over dim="feature". Call to_padded_tensor() first.')
    leaf = copy.copy(jagged_to_ragged(node._data[key], node._batch))
    leaf._jagged = 0  # the reduced rows are not jagged
    holder = node._like({key: leaf}, node._batch, None)
    return by_block(lambda parts: _per_leaf(op, parts[0], dims, False), holder, key, [holder])._dense()


def _across_leaves(op: Op, node: Node, dims: list[int] | str | None, keepdim: bool) -> Tensor:
    """One tensor, from all leaves laid end to end along the reduced dims."""
    leaves = [leaf for _, leaf in walk(node) if not isinstance(leaf, (Constant, Column))]
    if not leaves:
        raise ValueError("reduce=True needs a tree with at least one tensor.")
    if dims is None:
        return op(torch.cat(wide_enough(_elements(node))), dim=[0], keepdim=False)
    n = len(node._batch)
    if any([isinstance(jagged_to_ragged(leaf, node._batch), Ragged) for leaf in leaves]):
        raise MismatchError("with a dim, reduce=True needs dense leaves. Call to_padded_tensor() first.")
    if not isinstance(dims, list):
        return op(torch.cat(wide_enough([_features(leaf, n) for leaf in leaves]), n), dim=[n], keepdim=keepdim)
    if any([leaf.shape != leaves[0].shape for leaf in leaves]):
        raise MismatchError('over a batch dim, reduce=True needs leaves of one shape. Reduce dim="feature" first.')
    return op(torch.cat(wide_enough(leaves), dims[0]), dim=dims, keepdim=keepdim)


def reduce_node(op: Op, node: Node, dim: Dims, keepdim: bool, reduce: bool) -> Any:
    """Apply a reduction in one of the ways that `Reductions` describes."""
    dims: Any = dim
    if dim is not None and dim != "feature":
        dims = [node._dim(d) for d in (dim if isinstance(dim, (list, tuple)) else [dim])]  # type: ignore[arg-type]
        if not dims:
            raise ValueError("dim is empty. To reduce over everything, leave it out.")
    return _across_leaves(op, node, dims, keepdim) if reduce else _per_leaf(op, node, dims, keepdim)


def _reduction(name: str) -> _Reduction:
    op = getattr(torch, name)

    def method(self: Node, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False, **options: Any) -> Any:
        return reduce_node(functools.partial(op, **options), self, dim, keepdim, reduce)

    method.__name__, method.__qualname__ = name, f"Reductions.{name}"
    method.__doc__ = f"""`torch.{name}` of each leaf: over everything, over batch dims, or over `dim="feature"`.

    `reduce=True` pools the leaves and gives one tensor. Other keywords go to torch. A reduction over the batch keeps
    constants and leaves columns out.
    """
    return method


class Reductions(Node):
    """Reductions act on each leaf: over everything, over batch dims, or over the dims that follow the batch."""

    sum = _reduction("sum")
    mean = _reduction("mean")
    std = _reduction("std")
    var = _reduction("var")
    amin = _reduction("amin")
    amax = _reduction("amax")

    def norm(self, p: float = 2, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """The vector `p`-norm of each leaf, or with `reduce=True` of all together. `dim` is as for `sum`.

        >>> tdfunc.freeze({"a": [3.0, 0.0], "b": [4.0, 1.0]}, [2]).norm(dim="feature", reduce=True)
        tensor([5., 1.])
        """
        return reduce_node(functools.partial(torch.linalg.vector_norm, ord=p), self, dim, keepdim, reduce)

    def all(self, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """Whether every element of every tensor is true, as a bool. With arguments, a reduction like `sum`."""
        if dim is None and not keepdim and not reduce:
            return all(bool(flat.all()) for flat in _elements(self))
        return reduce_node(torch.all, self, dim, keepdim, reduce)

    def any(self, dim: Dims = None, keepdim: bool = False, *, reduce: bool = False) -> Any:
        """Whether any element of any tensor is true, as a bool. With arguments, a reduction like `sum`."""
        if dim is None and not keepdim and not reduce:
            return any(bool(flat.any()) for flat in _elements(self))
        return reduce_node(torch.any, self, dim, keepdim, reduce)
