"""tensordict's way to move tensors out of a module and into one. Unlike `nn.call`, the latter changes the module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tdfunc._torch import MODULES, PARAMETERS
from tdfunc.core.crossing import loose_leaves
from tdfunc.core.join import stack_nodes
from tdfunc.core.traverse import from_paths, replace_leaves, walk
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import unwrap
from tdfunc.modules.call import same_tensor
from tdfunc.modules.ensemble import stack_tensors
from tdfunc.modules.parameters import Place, locate, module_tensors, require_module
from tdfunc.tracing.context import is_recording
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict


def tensors_of(module: Module, use_state_dict: bool) -> dict[Path, Any]:
    """A module's own parameters and buffers, or else the values of its `state_dict`."""
    require_module(module)
    if use_state_dict:
        state = module.state_dict().items()
        return {tuple(key.split(".")): x if isinstance(x, Tensor) else Constant(x) for key, x in state}
    return module_tensors(module, allow_lazy=True)


def stacked_tensors(modules: Sequence[Module], use_state_dict: bool, expand_identical: bool) -> dict[Path, Any]:
    """`tensors_of` several modules, stacked. With `expand_identical`, one that all of them hold is not copied."""
    if use_state_dict:
        return dict(walk(stack_nodes([from_paths(FrozenTensorDict, tensors_of(module, True)) for module in modules])))
    stacked = stack_tensors(modules)
    members = [module_tensors(module) for module in modules] if expand_identical else [{}]
    for path, x in members[0].items():
        if all([member[path] is x for member in members]):
            stacked[path] = x.expand(len(modules), *x.shape)
    return stacked


def _is_data(x: Tensor) -> bool:
    """Whether `x` is just values, which no graph or transform follows."""
    return not (is_recording() or x.requires_grad or torch.func.debug_unwrap(x) is not x)


def _planned(module: Module, places: list[Place], as_parameters: bool) -> list[Place]:
    """The writes to make: data become parameters where those were, and weights that were tied stay so."""
    planned: dict[Path, Place] = {}
    firsts: dict[int, tuple[Tensor, Tensor]] = {}
    for path, table, is_parameter, given in places:
        old, new = table[path[-1]], given
        if (
            as_parameters
            and is_parameter
            and isinstance(old, Parameter)
            and not isinstance(new, Parameter)
            and _is_data(new)
        ):
            new = Parameter(new, old.requires_grad and (new.is_floating_point() or new.is_complex()))
        if old is not None and id(old) in firsts:
            first, made = firsts[id(old)]
            comparable = _is_data(first) and _is_data(given) and not (first.is_meta or given.is_meta)
            new = made if same_tensor(first, given) or (comparable and torch.equal(first, given)) else new
        elif old is not None:
            firsts[id(old)] = given, new
        planned[path] = path, table, is_parameter, new
    ties = {
        path: firsts[id(x)][1]
        for path, x in tensors_of(module, False).items()
        if id(x) in firsts and path not in planned
    }
    return locate(module, ties, list(planned.values()))


def _copy_into(places: list[Place]) -> None:
    for path, table, _, new in places:
        if table[path[-1]] is None or table[path[-1]].shape != new.shape:
            raise MismatchError(f"the module has no tensor of shape {list(new.shape)} at {show(path)}. Omit inplace.")
    with torch.no_grad():
        for path, table, _, new in places:
            table[path[-1]].copy_(new)


def _put_into(places: list[Place]) -> None:
    for path, table, _, new in places:
        table[path[-1]] = new


def _snapshot(places: list[Place], copy: bool) -> list[Place]:
    """`places` with the tensors that are there now, or with copies of those."""
    held = [(path, table, kind, table[path[-1]]) for path, table, kind, _ in places]
    return [(path, table, kind, x.detach().clone() if copy and x is not None else x) for path, table, kind, x in held]


def _owner(module: Module, path: Path) -> Any:
    """The submodule that holds the tensor at `path`, or `None`."""
    owner: Any = module
    for name in path[:-1]:
        owner = None if owner is None else vars(owner)[MODULES].get(name)
    return owner


def _locate_with_attributes(module: Module, tree: Tree) -> list[Place]:
    """`locate`, which also finds the tensors that a module has as plain attributes."""
    try:
        return locate(module, tree, [])
    except KeyError:
        tables = {path: vars(owner) for path, _ in walk(tree) if (owner := _owner(module, path)) is not None}
        plain = [
            (path, table, False, tree[path])
            for path, table in tables.items()
            if isinstance(table.get(path[-1]), Tensor)
        ]
    return locate(module, tree.exclude(*[place[0] for place in plain]), plain)


def _register_by_type(module: Module, places: list[Place]) -> Callable[[], None]:
    """Make the plain tensors among the parameters attributes, and the reverse. Gives what undoes that."""
    moves = []
    for path, table, is_parameter, new in places:
        if is_parameter != isinstance(new, Parameter) and (owner := _owner(module, path)) is not None:
            if is_parameter or table is vars(owner):
                moves.append((path[-1], table, vars(owner) if is_parameter else vars(owner)[PARAMETERS], list(table)))
    for name, source, target, _ in moves:
        if name in source:  # a layer that is used twice has two paths
            target[name] = source.pop(name)

    def undo() -> None:
        for name, source, target, order in moves:
            source[name] = target.pop(name, None)
            for key in [key for key in order if key in source]:  # an optimizer's state goes by this order
                source[key] = source.pop(key)

    return undo


def _load_state(tree: Tree, module: Module, inplace: bool) -> None:
    state = {".".join(path): unwrap(leaf) for path, leaf in walk(tree)}
    if not all([isinstance(x, Parameter) or _is_data(x) for x in state.values() if isinstance(x, Tensor)]):
        raise ValueError("load_state_dict would cut these tensors off from their gradients. Drop use_state_dict.")
    if unknown := module.load_state_dict(state, strict=False, assign=not inplace).unexpected_keys:
        raise KeyError(f"the keys {unknown} name nothing in {type(module).__name__}. Rename or exclude them.")


def swap(
    tree: Tree, module: Module, inplace: bool, use_state_dict: bool, as_parameters: bool
) -> tuple[dict[Path, Tensor], Callable[[], None]]:
    """Put the tensors of `tree` into `module`. Gives those that it had, and what puts them back."""
    require_module(module)
    tree = replace_leaves(tree, dict(loose_leaves(tree)))  # a frozen record inside must not lend its tensors
    write = _copy_into if inplace else _put_into
    places = locate(module, module_tensors(module), []) if use_state_dict else _locate_with_attributes(module, tree)
    if not (inplace or use_state_dict):
        places = _planned(module, places, as_parameters)
    before = _snapshot(places, copy=inplace)
    if use_state_dict:
        try:
            _load_state(tree, module, inplace)
        except Exception:
            write(before)
            raise
    else:
        write(places)
    old = {path: x for path, _, _, x in before if x is not None}
    if as_parameters or inplace or use_state_dict or torch.compiler.is_compiling():
        return old, lambda: write(before)
    register_again = _register_by_type(module, places)

    def undo() -> None:
        register_again()
        write(before)

    return old, undo
