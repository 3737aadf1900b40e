"""Joining the results of several calls of one function: the steps of a loop, the members of an ensemble, chunks."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.join import cat_nodes, stack_nodes
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of
from tdfunc.errors import MismatchError
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import column
from tdfunc.leaves.constant import same_value
from tdfunc.tree.pytrees import PyTree, describe, open_container, refuse_hidden_tensors, zip_structures

NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def _kind(value: object) -> str:
    if isinstance(value, (Tensor, *NUMBERS)):
        return "numbers"
    if isinstance(value, (Node, Coded)):
        return "tree" if isinstance(value, Node) else "rows"
    return "none" if value is None else "value" if open_container(value) is None else "container"


def _shared_kind(values: Sequence[object]) -> str:
    kinds = [_kind(value) for value in values]
    for i, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise MismatchError(
                f"item {i} is {describe(values[i])}, but item 0 is {describe(values[0])}, so they cannot be joined. "
                "Give all the same structure, with zeros rather than None for what is missing."
            )
    return kinds[0]


def number_like(number: Any, tensor: Tensor) -> Tensor:
    """A number in the shape of a tensor, with the dtype that their sum would have."""
    number = number.item() if isinstance(number, np.generic) else number
    return torch.full(tensor.shape, number, dtype=torch.result_type(tensor, number), device=tensor.device)


def _as_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Tensors as they are, and the numbers between them in their shape."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) == len(values):
        return tensors
    if not tensors:
        return list(torch.tensor(values).unbind())
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    model = tensors[0].to(dtype)
    return [value if isinstance(value, Tensor) else number_like(value, model) for value in values]


def clamped_dim(dim: int, ndim: int) -> int:
    """Where a new dim goes among `ndim` others: at `dim`, or at the nearest end if there are too few."""
    return min(dim, ndim) if dim >= 0 else max(dim + ndim + 1, 0)


def stack_outputs(outputs: Sequence[PyTree], dim: int = 0, *, clamp: bool = False) -> PyTree:
    """Stack pytrees of one structure. Numbers become tensors, other values columns, and `None` stays.

    With `clamp`, a leaf that has too few dims for `dim` is stacked at its nearest end.
    """

    def stack(path: Path, *values: Any) -> Any:
        kind, first = _shared_kind(values), values[0]
        if kind == "none":
            return None
        if kind == "value":
            refuse_hidden_tensors(first)
            return column(values)
        if kind == "tree":
            return stack_nodes(values, clamped_dim(dim, len(batch_of(first))) if clamp else dim)
        if kind == "rows":
            at = clamped_dim(dim, len(first.batch_size)) if clamp else dim
            return first._join(values, lambda codes: torch.stack(list(codes), at))
        tensors = _as_tensors(values)
        return torch.stack(tensors, clamped_dim(dim, tensors[0].ndim) if clamp else dim)

    return zip_structures(stack, outputs)


def cat_leaves(values: Sequence[Any], dim: Any) -> Any:
    """Join trees, tensors or columns along a dim that they have. Other values must be equal, and stay."""
    kind, first = _shared_kind(values), values[0]
    if kind == "tree":
        return cat_nodes(values, dim)
    if kind == "rows":
        return first._join(values, lambda codes: torch.cat(list(codes), dim))
    if isinstance(first, Tensor):
        return torch.cat(list(values), dim)
    refuse_hidden_tensors(first)
    if not all([same_value(value, first) for value in values]):
        raise MismatchError(f"the Python values {list(values)[:5]} differ, and have no rows. Put each in a tree.")
    return first
