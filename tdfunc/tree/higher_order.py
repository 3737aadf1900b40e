"""Passing trees into torch's operators that take a function, such as `checkpoint` and `nested_compile_region`.

The compiler offers such a call to `Tree.__torch_function__`, and fails if that declines. Turning the protocol off
instead would turn it off inside the function too. So each tree travels in a box, which the function unpacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.utils.checkpoint

from tdfunc._torch import REGION_OPTIONS, HigherOrderOperator, torch_pytree
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed


class _Box:
    def __init__(self, content: Any) -> None:
        self.content = content


def is_higher_order(func: object) -> bool:
    """Whether `func` is an operator whose first argument is a function of the others."""
    return func is torch.utils.checkpoint.checkpoint or isinstance(func, HigherOrderOperator)


def _map_items(fn: Callable[[Any], Any], value: Any) -> Any:
    return torch_pytree.tree_map(fn, value, is_leaf=lambda item: isinstance(item, Node))


def _rebuilt(item: Any) -> Any:
    """A tree in new dicts. The compiler counts what an edited dict used to hold among the function's outputs."""
    return item._copy() if isinstance(item, Node) and not is_packed(item) else item


def _call_unboxed(body: _Box, *boxed: Any, **options: Any) -> Any:
    items, options = _map_items(lambda item: item.content if isinstance(item, _Box) else item, (boxed, options))
    return _map_items(_rebuilt, body.content(*items, **options))


def call_higher_order(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, with no tree in sight of `func` itself."""
    if not args or not callable(args[0]):
        return NotImplemented
    if getattr(args[0], REGION_OPTIONS, None) is not None:
        raise TypeError("a nested_compile_region with options cannot take a tree. Pass its tensors, or to_dict().")
    rest, kwargs = _map_items(lambda item: _Box(item) if isinstance(item, Node) else item, (tuple(args[1:]), kwargs))
    return func(_call_unboxed, _Box(args[0]), *rest, **kwargs)  # the compiler refuses a closure here
