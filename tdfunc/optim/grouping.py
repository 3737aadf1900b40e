"""A different optimizer for each group of parameters."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import batch_of, divide, walk
from tdfunc.errors import KeyMismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.ragged import Ragged
from tdfunc.optim.gradients import gradients_by_path, with_leaves
from tdfunc.optim.optimizer import Optimizer, Restore, State, dict_of, new_counter, require_optimizer, tree_like
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree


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
