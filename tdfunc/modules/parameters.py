"""A module's tensors as trees, and the places in a module that a tree's keys name."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from tdfunc._torch import BUFFERS, COMPILED_CHILD, MODULES, PARAMETERS
from tdfunc.core.crossing import Copier
from tdfunc.core.node import Node, by_position
from tdfunc.core.traverse import entries_of, from_paths
from tdfunc.errors import show
from tdfunc.keys import Path, as_path
from tdfunc.leaves.entry import unwrap
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict

#: A key, the dict of a module that it leads to, whether that dict holds parameters, and the tensor given for it.
Place: TypeAlias = tuple[Path, Any, bool, Tensor]
#: Tensors for a module: a tree, or a mapping whose keys are nested, dotted or tuples. A list or tuple stands for
#: the numbered children of a `Sequential` or `ModuleList`.
ModuleTensors: TypeAlias = Tree | Mapping[Any, Any] | list[Any] | tuple[Any, ...]
_BRANCHES = (Node, dict, Mapping, list, tuple)
LAZY = (UninitializedParameter, UninitializedBuffer)


def require_module(value: object) -> None:
    """Refuse what is not a module."""
    if not isinstance(value, Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(value).__name__}.")


def module_tensors(
    module: Module, tables: tuple[str, ...] = (PARAMETERS, BUFFERS), prefix: Path = (), allow_lazy: bool = False
) -> dict[Path, Tensor]:
    """The tensors in the given `tables` of a module and its descendants. A tied one is under each of its keys."""
    require_module(module)
    state = module.__dict__
    found = {(*prefix, key): x for table in tables for key, x in state[table].items() if x is not None}
    for path, x in found.items():
        if isinstance(x, LAZY) and not allow_lazy:
            raise ValueError(f"{show(path)} belongs to a lazy layer and has no shape yet. Run the module once first.")
    for key, child in state[MODULES].items():
        if child is not None:
            found.update(module_tensors(child, tables, (*prefix, key), allow_lazy))
    return found


def distinct(tensors: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """Each tensor under only the first of its keys."""
    first: dict[int, Path] = {}
    for path, x in tensors.items():
        first.setdefault(id(x), path)
    return {path: tensors[path] for path in first.values()}


def _as_tree(tensors: dict[Path, Tensor], copy: bool) -> FrozenTensorDict:
    tree = from_paths(FrozenTensorDict, {path: x.detach() for path, x in tensors.items()})
    return tree._map(Copier()) if copy else tree


def parameters(module: Module, *, trainable: bool = False, copy: bool = True) -> FrozenTensorDict:
    """A snapshot of a module's parameters, which later training does not change.

    >>> list(tdfunc.nn.parameters(torch.nn.Sequential(torch.nn.Linear(2, 3))).keys(True, True))
    [('0', 'weight'), ('0', 'bias')]

    Args:
        module: Any module. A tied weight appears once, under its first key.
        trainable: Leave out the parameters that have `requires_grad=False`.
        copy: With `False`, share the module's memory, so that the tree changes when the module is trained.

    Returns:
        A frozen tree of detached tensors with no batch dims, nested as the module's children are.
    """
    found = distinct(module_tensors(module, (PARAMETERS,)))
    return _as_tree({path: x for path, x in found.items() if x.requires_grad or not trainable}, copy)


def buffers(module: Module, *, copy: bool = True) -> FrozenTensorDict:
    """A snapshot of a module's buffers, which later forward passes do not change.

    >>> list(tdfunc.nn.buffers(torch.nn.BatchNorm1d(2)).keys())
    ['running_mean', 'running_var', 'num_batches_tracked']

    Args:
        module: Any module. Buffers that `state_dict` leaves out are included.
        copy: With `False`, share the module's memory, so that the tree changes when the module runs.

    Returns:
        A frozen tree of detached tensors with no batch dims, nested as the module's children are.
    """
    return _as_tree(distinct(module_tensors(module, (BUFFERS,))), copy)


def _unknown(module: Module, path: Path, value: Any) -> Exception:
    state = module.__dict__
    present: Iterable[str] = [key for table in (PARAMETERS, BUFFERS, MODULES) for key in state[table].keys()]
    if path[-1] not in present:
        return KeyError(
            f"key {show(path)} names nothing in {type(module).__name__}, which has {present}. Rename or exclude it."
        )
    wanted = "a tree" if path[-1] in state[MODULES] else "a tensor"
    return TypeError(f"{show(path)} must be {wanted} to fit the module, not a {type(value).__name__}.")


def locate(module: Module, tree: Any, found: list[Place], prefix: Path = ()) -> list[Place]:
    """Add to `found` the place of each tensor in a tree or mapping. Keys may also be dotted, or tuples."""
    if isinstance(tree, (list, tuple)):
        tree = tree._asdict() if hasattr(tree, "_asdict") else by_position(tree)
    if not isinstance(tree, (Node, dict, Mapping)):
        raise TypeError(
            f"expected a tree of the module's tensors, as nn.parameters(module) gives, not a {type(tree).__name__}."
        )
    state = module.__dict__
    own_parameters, own_buffers, children = state[PARAMETERS], state[BUFFERS], state[MODULES]
    for key, value in (entries_of(tree) if isinstance(tree, Node) else tree).items():
        if key in own_parameters and isinstance(value, Tensor):
            found.append(((*prefix, key), own_parameters, True, value))
        elif key in own_buffers and isinstance(value, Tensor):
            found.append(((*prefix, key), own_buffers, False, value))
        elif key in children and children[key] is not None and isinstance(value, _BRANCHES):
            locate(children[key], value, found, (*prefix, key))
        elif key in children and unwrap(value) is None:  # a list's place for a layer that has no tensors
            continue
        elif key == COMPILED_CHILD:  # while compiling, torch.compile's wrapper is replaced by this child
            locate(module, value, found, (*prefix, key))
        elif not isinstance(key, str) or "." in key:
            head, *rest = key.split(".", 1) if isinstance(key, str) else as_path(key)
            locate(module, {head: {".".join(rest): value} if rest else value}, found, prefix)
        else:
            raise _unknown(module, (*prefix, key), value)
    return found
