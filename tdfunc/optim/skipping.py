"""Skipping the steps whose gradients are not finite."""

import torch

from tdfunc.core.traverse import batch_of
from tdfunc.optim.members import common_value, largest_magnitude, zero_unless
from tdfunc.optim.optimizer import Optimizer, Restore, State
from tdfunc.optim.wrapper import Wrapper
from tdfunc.tree.base import Tree


class SkipNonfinite(Wrapper):
    _keys = ("skipped",)

    def __repr__(self) -> str:
        return f"skip_nonfinite({self._inner!r})"

    def _init(self, params: Tree, restore: Restore) -> State:
        inner = self._inner._init(params, restore)
        return self._joined(inner, torch.zeros_like(inner["step"]))

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        inner, skipped = self._split(state)
        largest = largest_magnitude(grads, batch_of(params))
        finite = torch.ones_like(skipped, dtype=torch.bool) if largest is None else largest < torch.inf
        if not common_value(finite):  # a NaN in a discarded result would still reach a gradient through the step
            grads = zero_unless(finite, grads)
        new, inner = self._step_where(finite, params, grads, inner, restore)
        return new, self._joined(inner, skipped + ~finite.to(skipped.device))


def skip_nonfinite(optimizer: Optimizer) -> Optimizer:
    """Let a member whose gradients hold a NaN or an infinity keep its parameters and state. The others step.

    >>> params = tdfunc.freeze({"w": [1.0, 1.0]}, [2])
    >>> opt = tdfunc.optim.skip_nonfinite(tdfunc.optim.sgd(0.5))
    >>> params, state = opt.step(params, tdfunc.freeze({"w": [1.0, torch.nan]}, [2]), opt.init(params))
    >>> params["w"], state["skipped"]
    (tensor([0.5000, 1.0000]), tensor([0, 1]))

    Args:
        optimizer: Takes the steps.

    Returns:
        An optimizer that adds `"skipped"` to the state: how many steps each member has skipped.
    """
    return SkipNonfinite(optimizer)
