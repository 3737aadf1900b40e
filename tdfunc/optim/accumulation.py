"""Stepping with the mean of several gradients."""

import numbers
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import batch_of, divide, walk
from tdfunc.keys import Path
from tdfunc.optim.gradients import check_made_for, completed, with_leaves
from tdfunc.optim.hyper import checked, for_members
from tdfunc.optim.members import (
    choose,
    common_value,
    largest_magnitude,
    map_leaves,
    map_members,
    wide_zeros,
    zero_unless,
)
from tdfunc.optim.optimizer import Optimizer, Restore, State, trained_part
from tdfunc.optim.wrapper import Wrapper
from tdfunc.transforms.structure import protected
from tdfunc.tree.base import Tree


def _mean(count: Tensor, total: Tensor) -> Tensor:
    return total / count.to(total.device)


def _unmoved_if_idle(path: Path, total: Tree, new: Tree, old: Tree) -> dict[Path, Any]:
    """The parameter at `path`: its old value for the members that have gathered no gradient for it."""
    total, new, old = [divide(tree, lambda other, _: other == path)[0] for tree in (total, new, old)]
    largest = largest_magnitude(total, batch_of(total))
    return {} if largest is None else dict(walk(choose(largest != 0, new, old)))


class Accumulate(Wrapper):
    _keys = ("accumulated", "grad_sum")

    def __init__(self, optimizer: Optimizer, every: int | Tensor) -> None:
        super().__init__(optimizer)
        self._every = every

    def __repr__(self) -> str:
        return f"accumulate({self._inner!r}, every={self._every})"

    def _init(self, params: Tree, restore: Restore) -> State:
        inner = self._inner._init(params, restore)
        return self._joined(inner, torch.zeros_like(inner["step"]), trained_part(params)._map(wide_zeros))

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        inner, count, total = self._split(state)
        trained, count = trained_part(params), count + 1
        check_made_for(trained, total, "grad_sum")
        grads, missing = completed(trained, params, grads)
        total = map_leaves(lambda kept, grad: kept + grad.to(kept.dtype), packed_as(params, total), grads)
        due = count >= for_members("every", self._every, batch_of(params), count.device)
        if common_value(due) == 0:
            return protected(params), self._joined(inner, count, total)
        new, inner = self._step_where(due, params, map_members(_mean, count, total), inner, restore)
        if missing:  # weight decay and momentum must not move a parameter that has had no gradient
            kept = [_unmoved_if_idle(path, total, new, params) for path in missing]
            new = with_leaves(new, {path: leaf for leaves in kept for path, leaf in leaves.items()})
        return new, self._joined(inner, torch.where(due, 0, count), zero_unless(~due, total))


def accumulate(optimizer: Optimizer, every: int | Tensor) -> Optimizer:
    """Gather `every` gradients, and then step with their mean. In between, the parameters stay as they are.

    >>> opt, w = tdfunc.optim.accumulate(tdfunc.optim.sgd(1.0), every=2), torch.zeros(1)
    >>> state = opt.init(w)
    >>> for grad in (1.0, 3.0):
    ...     w, state = opt.step(w, torch.tensor([grad]), state)
    ...     print(w)
    tensor([0.])
    tensor([-2.])

    Args:
        optimizer: Takes the steps. Its schedules, and `state["step"]`, count only those.
        every: How many gradients make a step: an int, or an integer tensor with one for each member. A gradient that
            is missing counts as zero, and a parameter that has gathered none stays as it is.

    Returns:
        An optimizer that adds `"grad_sum"` to the state, and `"accumulated"`, the number of gradients in that sum.
    """
    if isinstance(every, Tensor) and not every.is_floating_point():
        return Accumulate(optimizer, checked("every", every, least=1))
    if not isinstance(every, numbers.Integral):
        raise TypeError(f"every is an int, or an integer tensor with one for each member, not {every!r}.")
    return Accumulate(optimizer, checked("every", int(every), least=1))
