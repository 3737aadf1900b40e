"""A loop that carries state along a batch dim."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc.core.join import stack_nodes
from tdfunc.core.node import Node
from tdfunc.leaves.column import column
from tdfunc.transforms.structure import map_structure
from tdfunc.transforms.vmap import mapped_dim, mapped_size
from tdfunc.tree.base import Tree

C = TypeVar("C")


class _Steps:
    """The rows of one input, as a single leaf."""

    def __init__(self, value: Any, dim: int | str) -> None:
        at = mapped_dim(value, dim)[1]
        self.rows = value.unbind(at) if isinstance(value, (Tree, Tensor)) else list(value)


def _own_copy(value: Any) -> Any:
    """A step may write into a mutable tree, which would change the input, or an earlier step's output."""
    return value.clone() if isinstance(value, Tree) and not value._frozen else value


def _stack(dim: int, *ys: Any) -> Any:
    if ys[0] is None:
        return None
    if isinstance(ys[0], (int, float)):
        return torch.tensor(ys)
    if not isinstance(ys[0], (Node, Tensor)):
        return column(ys)
    ndim = ys[0].ndim  # type: ignore[union-attr]
    at = max(-ndim - 1, min(dim, ndim))
    return stack_nodes(ys, at) if isinstance(ys[0], Node) else torch.stack(ys, at)


def scan(fn: Callable[[C, Any], tuple[C, Any]], init: C, xs: Any, dim: int = 0, reverse: bool = False) -> tuple[C, Any]:
    """Run `carry, y = fn(carry, x)` for each row `x` of `xs`. Return the last carry and the stacked `y`.

    >>> steps = tdfunc.freeze({"reward": [1.0, 0.0, 4.0]}, [3])
    >>> tdfunc.scan(lambda total, step: (step["reward"] + total / 2,) * 2, 0.0, steps, reverse=True)[1]
    tensor([2., 2., 4.])

    This is a Python loop, so `torch.compile` unrolls it.

    Args:
        fn: One step. `y` holds trees and tensors, or is `None`.
        init: The first carry.
        xs: Trees and tensors, alone or in tuples, lists and dicts.
        dim: The batch dim to go along. The `y` are stacked in it too, or last if they have fewer dims.
        reverse: Start at the last row. Each `y` still lands at the position of its row.
    """
    if not isinstance(dim, int):
        raise TypeError(f"scan takes the position of a dim, not {dim!r}. Use tree.names.index(name).")
    size = mapped_size(xs, dim)
    if size == 0:
        raise ValueError("scan needs at least one row, since only a call of fn tells what y holds.")
    inputs = map_structure(lambda x: None if x is None else _Steps(x, dim), xs)
    carry, ys = init, []
    for i in reversed(range(size)) if reverse else range(size):
        out = fn(
            *map_structure(
                _own_copy, (carry, map_structure(lambda steps, i=i: None if steps is None else steps.rows[i], inputs))
            )
        )
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError(f"scan's function returns (carry, y), not a {type(out).__name__}. For no y, give None.")
        carry = out[0]
        ys.append(out[1])
    return carry, map_structure(lambda *parts: _stack(dim, *parts), *(ys[::-1] if reverse else ys))
