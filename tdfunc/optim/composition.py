"""Putting optimizers together: in a chain with changes of the gradients, or one for each group of parameters."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from tdfunc.core.packed import is_packed, packed_as
from tdfunc.core.traverse import batch_of, divide, walk
from tdfunc.errors import KeyMismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.ragged import Ragged
from tdfunc.optim.hyper import Value, checked, for_members
from tdfunc.optim.members import densified, gradients_by_path, map_members, reduce_members, widened, with_leaves
from tdfunc.optim.optimizer import (
    Optimizer,
    Restore,
    State,
    dict_of,
    gradient_tree,
    new_counter,
    require_optimizer,
    tree_like,
)
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import as_tree, protected

# Changing the gradients before an optimizer sees them.


class Chain(Optimizer):
    def __init__(self, functions: tuple[Callable[[Any], Any], ...], optimizer: Optimizer) -> None:
        self._functions, self._inner = functions, optimizer

    def __repr__(self) -> str:
        return f"chain({''.join(getattr(fn, '__name__', repr(fn)) + ', ' for fn in self._functions)}{self._inner!r})"

    def _init(self, params: Tree, restore: Restore) -> State:
        return self._inner._init(params, restore)

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        if not is_packed(grads):
            gradients_by_path(params, grads)  # `restore` would drop a gradient that has no parameter
        changed = restore(protected(grads))
        for fn in self._functions:
            changed = fn(changed)
            if changed is None:
                raise TypeError(f"chain: {fn!r} returned None. It must return the new gradients.")
        return self._inner._step(params, gradient_tree(params, changed), state, restore)


def chain(*functions: Callable[[Any], Any] | Optimizer, optimizer: Optimizer | None = None) -> Optimizer:
    """Pass the gradients through some functions, and then to an optimizer.

    >>> from tdfunc import optim
    >>> opt, w = optim.chain(lambda g: optim.clip_by_global_norm(g, 1.0), optim.sgd(1.0)), torch.zeros(2)
    >>> opt.step(w, torch.tensor([30.0, 40.0]), opt.init(w))[0]
    tensor([-0.6000, -0.8000])

    Args:
        functions: Functions from gradients to gradients, followed by the optimizer. Each gets the gradients of all
            members at once. Wrap one that is written for a single member in `tdfunc.vmap`.
        optimizer: The optimizer, if it is not the last positional argument.

    Returns:
        An optimizer with the state of the given one.
    """
    *first, last = (*functions, optimizer) if optimizer is not None or not functions else functions
    last = require_optimizer(last, "the last argument of chain")
    for fn in first:
        if not callable(fn):
            raise TypeError(f"chain takes functions of the gradients and then one optimizer, but {fn!r} comes earlier.")
    return Chain(tuple(first), last)  # type: ignore[arg-type]


# The norm of each member's gradients, and clipping by it.

G = TypeVar("G")


def _norm(rows: Tensor) -> Tensor:
    # Given `dim=-1`, torch 2.10 traces a wrong shape if that dim has size 1.
    return torch.linalg.vector_norm(rows, dim=rows.ndim - 1, dtype=widened(rows.dtype))


def global_norm(tree: object) -> Tensor:
    """The 2-norm of all floating-point leaves together, for each member.

    >>> tdfunc.optim.global_norm(tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2]))
    tensor([5.0000, 0.5000])

    Args:
        tree: A tree whose batch dims count the members, or any other pytree.

    Returns:
        A tensor shaped like the batch size, in at least single precision.
    """
    node = as_tree(tree)[0]
    norm = reduce_members(_norm, node, batch_of(node))
    return torch.zeros(batch_of(node), device=node.device) if norm is None else norm


def _scaled(scale: Tensor, x: Tensor) -> Tensor:
    return (densified(x) * scale.to(x.device)).to(x.dtype) if has_gradient(x) else x


def clip_by_global_norm(grads: G, max_norm: Value) -> G:
    """Scale each member's gradients down to a joint 2-norm of at most `max_norm`, as `clip_grad_norm_` does.

    >>> grads = tdfunc.freeze({"a": [3.0, 0.3], "b": [4.0, 0.4]}, [2])
    >>> tdfunc.optim.clip_by_global_norm(grads, 1.0)["a"]
    tensor([0.6000, 0.3000])

    Args:
        grads: A tree whose batch dims count the members, or any other pytree.
        max_norm: A number, or a tensor shaped like the batch size.

    Returns:
        Gradients with the structure and dtypes of `grads`. Sparse ones come back dense.
    """
    tree, restore = as_tree(grads)
    norm = global_norm(tree)
    limit = for_members("max_norm", checked("max_norm", max_norm), batch_of(tree), norm.device)
    scale = (limit / (norm + 1e-6)).clamp_max(1).to(norm.dtype)
    return restore(map_members(_scaled, scale, tree))


# A different optimizer for each group of parameters.


def _one_member(leaf: Any, batch_dims: int) -> Tensor:
    """The first member's tensor. For ragged rows, it is the first row that holds floats."""
    if isinstance(leaf, Ragged):
        leaf, batch_dims = next(sample for sample in leaf._samples() if has_gradient(sample[0]))
    elif leaf.is_nested:
        return leaf.unbind()[0]
    return leaf.new_empty(leaf.shape[batch_dims:]) if 0 in leaf.shape else leaf[(0,) * batch_dims]


def _part(tree: Tree, paths: Collection[Path]) -> Tree:
    return divide(tree, lambda path, _: path in paths)[0]


def _unchanged(tree: Tree) -> Tree:
    return tree


class Groups(Optimizer):
    def __init__(self, optimizers: dict[str, Optimizer | None], label: Callable[[Path, Tensor], str]) -> None:
        self._optimizers, self._label = optimizers, label

    def __repr__(self) -> str:
        return f"groups({self._optimizers!r}, {getattr(self._label, '__name__', self._label)})"

    def _groups(self, params: Tree) -> dict[str, tuple[Optimizer, set[Path]]]:
        """Each group that is trained and not empty, with its optimizer and the paths of its parameters."""
        paths: dict[str, set[Path]] = {name: set() for name in self._optimizers}
        for path, leaf in walk(params):
            if has_gradient(leaf):
                name = self._label(path, _one_member(leaf, len(batch_of(params))))
                if not isinstance(name, str) or name not in paths:
                    raise KeyMismatchError(
                        f"label gave {name!r} for {show(path)}, but the groups are {list(paths)}. Add that group, "
                        "with None as its optimizer to freeze it."
                    )
                paths[name].add(path)
        return {name: (opt, paths[name]) for name, opt in self._optimizers.items() if opt is not None and paths[name]}

    def _init(self, params: Tree, restore: Restore) -> State:
        states = {
            name: tree_like(params, optimizer._init(packed_as(params, _part(params, paths)), _unchanged))
            for name, (optimizer, paths) in self._groups(params).items()
        }
        return {"step": new_counter(params), "groups": tree_like(params, states)}

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        if sorted(state.keys()) != ["groups", "step"]:
            raise self._foreign_state(state, ["step", "groups"])
        groups, states = self._groups(params), dict_of(state["groups"])
        if sorted(states.keys()) != sorted(groups.keys()):
            raise self._foreign_state(states, groups)
        gradients_by_path(params, grads)  # raises for a gradient that would land in no group
        leaves = {}
        for name, (optimizer, paths) in groups.items():
            try:
                own = packed_as(params, _part(params, paths))
                new, entries = optimizer._step(own, _part(grads, paths), dict_of(states[name]), _unchanged)
            except Exception as error:
                error.add_note(f"in the group {name!r}")
                raise
            states[name] = tree_like(params, entries)
            leaves.update(dict(walk(new)))
        return with_leaves(params, leaves), {"step": state["step"] + 1, "groups": tree_like(params, states)}


def groups(optimizers: Mapping[str, Optimizer | None], label: Callable[[Path, Tensor], str]) -> Optimizer:
    """Train each group of parameters with its own optimizer, or freeze it.

    >>> from tdfunc import optim
    >>> params = tdfunc.freeze({"body": {"w": [1.0]}, "head": {"w": [1.0]}})
    >>> opt = optim.groups({"head": optim.sgd(0.5), "body": None}, lambda path, leaf: path[0])
    >>> opt.step(params, params, opt.init(params))[0].to_dict()
    {'body': {'w': tensor([1.])}, 'head': {'w': tensor([0.5000])}}

    Args:
        optimizers: An optimizer for each group's name. `None` freezes a group, which then needs no gradients.
        label: Takes the path of a floating-point leaf, as a tuple of strings, and the leaf without its batch dims, and
            returns the name of its group. It runs at every step, so decide by path, shape or dtype, and not by value.

    Returns:
        An optimizer whose state has each group's own under `("groups", name)`.
    """
    if not isinstance(optimizers, Mapping) or not callable(label):
        raise TypeError("groups takes a dict from names to optimizers, and a function label(path, leaf).")
    for name, optimizer in optimizers.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of a group is a string, not {name!r}.")
        if optimizer is not None:
            require_optimizer(optimizer, f"the group {name!r}")
    return Groups(dict(optimizers), label)
