"""Walking the tuples, lists and dicts that hold a function's trees and tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tdfunc._torch import torch_pytree
from tdfunc.core.node import Node
from tdfunc.leaves.base import Entry


def map_structure(fn: Callable[..., Any], value: Any, *guides: Any) -> Any:
    """Apply `fn` to each tree, tensor or other leaf in `value`, and to what `guides` have in that place.

    A guide follows the structure of `value`, except that an int or `None` stands for everything below it.
    """
    if isinstance(value, (Tensor, Entry)):
        return fn(value, *guides)
    children, spec = value, None
    if type(value) is not tuple:
        children, spec = torch_pytree.tree_flatten(value, is_leaf=lambda child: child is not value)
        if spec.is_leaf():
            return fn(value, *guides)
    columns = [_parts(guide, value, len(children)) for guide in guides]
    results = [map_structure(fn, *row) for row in zip(children, *columns, strict=True)]
    return tuple(results) if spec is None else spec.unflatten(results)


def _parts(guide: Any, value: Any, count: int) -> Any:
    if guide is None or isinstance(guide, (int, str)):
        return [guide] * count
    if type(guide) is tuple and len(guide) == count:
        return guide
    if isinstance(guide, dict) and isinstance(value, dict):
        parts = [guide[key] for key in value] if guide.keys() == value.keys() else []
    else:
        parts = torch_pytree.tree_flatten(guide, is_leaf=lambda child: child is not guide)[0]
    if len(parts) != count or isinstance(guide, (Tensor, Entry)):
        raise ValueError(f"{guide!r} does not have the structure of the {type(value).__name__} with {count} items.")
    return parts


def protected(value: Any) -> Any:
    """`value` with the nesting of its mutable trees copied, so that a user's function cannot change their keys."""
    return map_structure(lambda x: x._copy() if isinstance(x, Node) and not x._frozen else x, value)


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `fn` to the tensors in `value`, always in one order. A packed tree gives its buffers."""
    return map_structure(lambda x: fn(x) if isinstance(x, Tensor) else x._map(fn) if isinstance(x, Entry) else x, value)
