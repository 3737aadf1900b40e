"""How torch's functions, its operators that take a function, and its `DataLoader` reach trees."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint

from tdfunc._torch import REGION_OPTIONS, HigherOrderOperator, torch_pytree
from tdfunc.core.batch import as_device, relabel
from tdfunc.core.join import cat_nodes, stack_nodes
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed
from tdfunc.tree.arithmetic import POINTWISE, call_pointwise, choose_rows

# Passing trees into torch's operators that take a function, such as `checkpoint` and `nested_compile_region`. The
# compiler offers such a call to `Tree.__torch_function__`, and fails if that declines. Turning the protocol off
# instead would turn it off inside the function too. So each tree travels in a box, which the function unpacks.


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


# Passing trees into torch's other functions.

_METHODS = frozenset(
    "all amax amin any chunk clone detach flatten flip gather masked_fill masked_select mean movedim narrow numel "
    "permute repeat_interleave reshape roll squeeze std sum transpose unbind unflatten unsqueeze var "
    "broadcast_to cummax cummin logsumexp max min moveaxis nanmean nansum prod quantile softmax swapaxes swapdims "
    "tensor_split tile".split()
)
_LIKE = frozenset("empty_like full_like ones_like rand_like randint_like randn_like zeros_like".split())
# What `tensor + tree` and its kin call, beyond the names of the pointwise methods.
_OPERATORS = frozenset(
    f"__{side}{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift lt le gt ge eq ne".split()
    for side in ("", "r")
)


def _method(tree: Node, name: str) -> Any:
    """A tree's method, even if a field of its class hides it."""
    if name not in (tree._declared_keys() or ()):
        return getattr(tree, name)
    return functools.partial(getattr(tree._plain(), name), tree)


def _stack(tensors: Any, dim: int = 0) -> Any:
    # As a `collate_fn`, `torch.stack` is handed the batch that `__getitems__` has already gathered.
    return tensors.movedim(0, dim) if isinstance(tensors, Node) else stack_nodes(tensors, dim)  # type: ignore[attr-defined]


def _cat(tensors: Any, dim: int = 0) -> Any:
    return cat_nodes(list(tensors), dim)


def _split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    return _method(tensor, "split")(split_size_or_sections, dim)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "stack": _stack,
    "cat": _cat,
    "concat": _cat,
    "concatenate": _cat,
    "split": _split,
}


# Names are looked up by function, since compiled code cannot read the `__name__` of a built-in method.
_NAMES = {getattr(torch, name): name for name in (*_METHODS, *_LIKE, *_FUNCTIONS, *POINTWISE, "where")} | {
    getattr(torch.Tensor, name): name for name in (*_OPERATORS, *POINTWISE) if hasattr(torch.Tensor, name)
}


def torch_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`Tree.__torch_function__`."""
    if is_higher_order(func):
        return call_higher_order(func, args, kwargs)
    name = func.__name__ if isinstance(func, FunctionType) else _NAMES.get(func, "")
    if "out" in kwargs:
        out, result = kwargs["out"], torch_function(func, args, {k: v for k, v in kwargs.items() if k != "out"})
        if out is None or result is NotImplemented:
            return result
        out[()] = result
        return out
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*args, **kwargs)
    trees = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Node)]
    is_pairwise = name in ("max", "min") and len(args) == 2 and isinstance(args[1], (Node, torch.Tensor))
    if trees and (name in POINTWISE or name in _OPERATORS or is_pairwise):
        return call_pointwise(func, trees[0], args, kwargs, POINTWISE.get(name.strip("_")))
    if name == "where" and len(args) + len(kwargs) == 3:
        sides = [kwargs[key] for key in ("condition", "input", "other")[len(args) :]]
        return call_pointwise(func, trees[0], [*args, *sides], {}, choose_rows)
    if not args or not isinstance(args[0], Node):
        return NotImplemented
    if name in _LIKE:
        tree = args[0]._map(lambda x: func(x, *args[1:], **kwargs))
        return tree if kwargs.get("device") is None else relabel(tree, None, as_device(kwargs["device"]))
    if name in ("permute", "flip", "reshape", "tile", "broadcast_to"):
        return _method(args[0], name)(*args[1:], *kwargs.values())
    return _method(args[0], name)(*args[1:], **kwargs) if name in _METHODS else NotImplemented


def collate(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """The default collation of trees: rows are stacked, and a batch from `__getitems__` is ready as it is."""
    return batch if isinstance(batch, Node) else stack_nodes(list(batch), separate_rows=True)
