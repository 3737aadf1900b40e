"""Running a module with other tensors."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tdfunc import _torch
from tdfunc._torch import same_view
from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import from_paths
from tdfunc.errors import MismatchError, show
from tdfunc.modules.copies import Binding
from tdfunc.modules.tensors import ModuleTensors, Place, distinct, locate, module_tensors
from tdfunc.stand_ins.layers import adapt
from tdfunc.stand_ins.value_readers import MAPPED_READS
from tdfunc.tracing.context import note_module
from tdfunc.tree.frozen import FrozenTensorDict


def same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same elements of the same memory, seen through any transforms."""
    if a is b or torch.compiler.is_compiling():
        return a is b
    a, b = torch.func.debug_unwrap(a), torch.func.debug_unwrap(b)
    return _torch.is_alias(a, b) and same_view(a, b)


def _replacements(places: list[Place]) -> dict[int, Tensor]:
    """The given tensors, by the id of the module's tensor that each stands in for."""
    if torch.compiler.is_compiling():
        return _checked_replacements(places)
    return _torch.call_without(MAPPED_READS, _checked_replacements, places)  # it would slow each read of a shape


def _checked_replacements(places: list[Place]) -> dict[int, Tensor]:
    replaced: dict[int, Tensor] = {}
    for path, table, is_parameter, new in places:
        old = table[path[-1]]
        if old is None:
            raise KeyError(f"the module's {show(path)} is None, so it takes no tensor. Exclude that key.")
        if is_parameter and new.shape != old.shape:
            raise MismatchError(
                f"{show(path)} has the shape {list(new.shape)}, and the module's is {list(old.shape)}. "
                "For stacked parameters, call under tdfunc.vmap, or index one member."
            )
        if id(old) not in replaced:
            replaced[id(old)] = new
        elif not same_tensor(replaced[id(old)], new):
            first = next(other for other, other_table, _, _ in places if other_table[other[-1]] is old)
            raise MismatchError(
                f"{show(first)} and {show(path)} are one tensor in the module, but got two. Exclude one of them."
            )
    return replaced


def bind(
    module: Module, replaced: dict[int, Tensor], inputs: Any, method: MethodType | None = None
) -> tuple[Module, Callable[..., Any]]:
    """A copy of `module` for one call with `inputs`, and the function that runs it, or that runs its `method`."""
    note_module(module)
    binding = Binding(module, replaced)
    entry = binding.module if method is None else functools.partial(_run_method, binding.module, method)
    return binding.module, adapt(binding.layers, inputs, entry)


def _run_method(copy: Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The copy's attribute may have been adapted, or pointed at the copy. A base class's method has no such attribute.
    is_attribute = getattr(method.__self__, method.__name__, None) == method
    return (getattr(copy, method.__name__) if is_attribute else method.__func__.__get__(copy))(*args, **kwargs)


def _module_and_method(target: object) -> tuple[Module, MethodType | None]:
    if isinstance(target, Module):
        return target, None
    if isinstance(target, MethodType) and isinstance(target.__self__, Module):
        return target.__self__, target
    raise TypeError(f"expected a torch.nn.Module or one of its methods, not a {type(target).__name__}.")


def call(module: Module | Callable[..., Any], params: ModuleTensors, /, *args: Any, **kwargs: Any) -> Any:
    """The output of `module` with `params` in place of its own tensors. The module never changes.

    >>> net = torch.nn.Linear(2, 1)
    >>> tdfunc.nn.call(net, tdfunc.freeze({"weight": [[1.0, 2.0]], "bias": [0.5]}), torch.ones(2))
    tensor([3.5000])

    Args:
        module: Any module, or a method of one, such as `model.encode`. A shallow copy of the module runs, so threads
            may share it. Updates to buffers are dropped.
        params: A tree or mapping of parameters, and of buffers if you like. A missing entry falls back to the module's
            own, and an unknown key raises. A tied weight needs only one of its keys.
        args: The module's arguments.
        kwargs: Its keyword arguments.

    Returns:
        What the module returns.
    """
    module, method = _module_and_method(module)
    _, run = bind(module, _replacements(locate(module, params, [])), (args, kwargs), method)
    return run(*args, **kwargs)


def call_with_state(
    module: Module | Callable[..., Any], params: ModuleTensors, buffers: ModuleTensors, /, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Run `module` with the given parameters and buffers, and return its updated buffers too.

    >>> net = torch.nn.BatchNorm1d(1)
    >>> params, buffers = tdfunc.nn.parameters(net), tdfunc.nn.buffers(net)
    >>> _, new = tdfunc.nn.call_with_state(net, params, buffers, torch.tensor([[1.0], [3.0]]))
    >>> buffers["running_mean"], new["running_mean"]
    (tensor([0.]), tensor([0.2000]))

    Args:
        module: Any module, or a method of one. The module never changes.
        params: A tree or mapping of parameters. A missing entry falls back to the module's own.
        buffers: A tree or mapping of buffers, which is not written. A missing entry falls back to the module's own.
        args: The module's arguments.
        kwargs: Its keyword arguments.

    Returns:
        The module's output, and a tree of all its buffers after the call. That tree is frozen, mutable or packed as
        `buffers` is.
    """
    module, method = _module_and_method(module)
    copy, run = bind(module, _replacements(locate(module, buffers, locate(module, params, []))), (args, kwargs), method)
    output = run(*args, **kwargs)
    kind = buffers._plain() if isinstance(buffers, Node) else FrozenTensorDict
    new = from_paths(kind, distinct(module_tensors(copy, (_torch.BUFFERS,))))
    return output, packed_as(buffers, new) if isinstance(buffers, Node) else new
