"""First-class dims from `functorch.dim`. A bound dim leaves the batch size until it is ordered back."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc.core.node import N, Node
from tdfunc.core.traverse import walk
from tdfunc.errors import blame
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.entry import Entry
from tdfunc.typing import Shape


def _is_instance(value: Any, name: str) -> bool:
    # Whoever holds a dim has imported the module, and nobody else should pay for that import.
    if torch.compiler.is_compiling() or not type(value).__module__.startswith("functorch"):
        return False
    return isinstance(value, vars(sys.modules["functorch.dim"])[name])


def is_dim(value: Any) -> bool:
    """Whether `value` is a dim, or a tuple or list of dims that share one position."""
    if isinstance(value, (tuple, list)):
        return len(value) > 0 and _is_instance(value[0], "Dim")
    return _is_instance(value, "Dim")


def is_dim_tensor(value: Any) -> bool:
    """Whether `value` is a tensor with bound dims."""
    return _is_instance(value, "Tensor")


def refuse_coded(node: Node) -> None:
    """Dims cannot be bound on columns or ragged rows."""
    for path, leaf in walk(node):
        if isinstance(leaf, Coded):
            error = TypeError("first-class dims work on tensors only. Exclude this leaf, or use tdfunc.vmap.")
            blame(error, *path)
            raise error


def _dims_of(item: Any) -> Sequence[Any]:
    return item if isinstance(item, (tuple, list)) else [item]


def bind_batch(node: Node, batch_size: Sequence[Any]) -> tuple[dict[str, Any], Shape]:
    """The entries and batch size for a constructor whose `batch_size` has dims, which each leaf binds if it has not."""
    refuse_coded(node)
    index = tuple(size if is_dim(size) else slice(None) for size in batch_size)
    batch = tuple(size for size in batch_size if not is_dim(size))

    def bind(parent: Node) -> dict[str, Any]:
        return {
            key: bind(v) if isinstance(v, Node) else v if isinstance(v, Entry) or is_dim_tensor(v) else v[index]
            for key, v in parent._data.items()
        }

    return bind(node), batch


def order(node: N, groups: Sequence[Any]) -> N:
    """Make bound dims the leading batch dims again."""
    if not all(is_dim(group) for group in groups):
        raise TypeError("order takes dims from functorch.dim, or tuples of them. For positions, use permute.")
    refuse_coded(node)

    def place(x: Any) -> Any:
        for dim in [dim for group in groups for dim in _dims_of(group)]:
            if not any(dim is bound for bound in getattr(x, "dims", ())):
                x = x[None].expand(dim.size, *x.shape)[dim]
        return x.order(*groups)

    sizes = tuple(math.prod(dim.size for dim in _dims_of(group)) for group in groups)
    return node._copy()._move(place, (), sizes, lambda _: (None,) * len(sizes))
