"""tensordict's way to move tensors out of a module and into one. Unlike `nn.call`, the latter changes the module."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tdfunc.core.traverse import from_paths
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.modules.call import same_tensor
from tdfunc.modules.state import Place, locate, module_tensors, require_module
from tdfunc.mutable.writable import Writable

W = TypeVar("W", bound=Writable)


def _is_data(x: Tensor) -> bool:
    """Whether `x` is just values, which no graph or transform follows."""
    return not (torch.compiler.is_compiling() or x.requires_grad or torch.func.debug_unwrap(x) is not x)


def _planned(module: Module, places: list[Place]) -> list[Place]:
    """The writes to make: data become parameters where those were, and weights that were tied stay so."""
    planned: dict[Path, Place] = {}
    firsts: dict[int, tuple[Tensor, Tensor]] = {}
    for path, table, is_parameter, given in places:
        old, new = table[path[-1]], given
        if is_parameter and isinstance(old, Parameter) and not isinstance(new, Parameter) and _is_data(new):
            new = Parameter(new, old.requires_grad and (new.is_floating_point() or new.is_complex()))
        if old is not None and id(old) in firsts:
            first, made = firsts[id(old)]
            comparable = _is_data(first) and _is_data(given) and not (first.is_meta or given.is_meta)
            new = made if same_tensor(first, given) or (comparable and torch.equal(first, given)) else new
        elif old is not None:
            firsts[id(old)] = given, new
        planned[path] = path, table, is_parameter, new
    ties = {
        path: firsts[id(x)][1] for path, x in module_tensors(module).items() if id(x) in firsts and path not in planned
    }
    return locate(module, ties, list(planned.values()))


def _copy_into(places: list[Place]) -> None:
    for path, table, _, new in places:
        if table[path[-1]] is None or table[path[-1]].shape != new.shape:
            raise MismatchError(f"the module has no tensor of shape {list(new.shape)} at {show(path)}. Omit inplace.")
    with torch.no_grad():
        for path, table, _, new in places:
            table[path[-1]].copy_(new)


def to_module(tree: W, module: Module, inplace: bool) -> W:
    """`TensorDict.to_module`."""
    require_module(module)
    places = locate(module, tree, [])
    places = places if inplace else _planned(module, places)
    before: list[Any] = [(path, table, kind, table[path[-1]]) for path, table, kind, _ in places]
    if inplace:
        before = [(path, table, kind, x if x is None else x.detach().clone()) for path, table, kind, x in before]

    def write(places: Any) -> None:
        if inplace:
            _copy_into(places)
            return
        for path, table, _, new in places:
            table[path[-1]] = new

    write(places)
    old = from_paths(type(tree._rekeyed()), {path: x for path, _, _, x in before if x is not None})
    old._on_exit = lambda _: write(before)
    return old
