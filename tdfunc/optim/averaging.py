"""A moving average of the parameters."""

from typing import Any

from torch import Tensor

from tdfunc.core.packed import packed_as
from tdfunc.optim.gradients import check_made_for
from tdfunc.optim.hyper import Hyper, Value, at_step, checked
from tdfunc.optim.members import map_members, widened
from tdfunc.optim.optimizer import Optimizer, Restore, State, frozen
from tdfunc.optim.wrapper import Wrapper
from tdfunc.transforms.grad import has_gradient
from tdfunc.transforms.structure import as_tree
from tdfunc.tree.base import Tree


def _started(param: Tensor) -> Tensor:
    return param.to(widened(param.dtype) if has_gradient(param) else param.dtype, copy=True)


def _followed(weight: Value, param: Tensor, average: Tensor) -> Tensor:
    if not has_gradient(param):
        return param.clone()
    weight = weight.to(average.device, average.dtype) if isinstance(weight, Tensor) else weight
    return average.lerp(param.to(average.dtype), weight)


def _as_given(average: Tree, restore: Restore) -> Any:
    """The average of a bare tensor is a bare tensor too."""
    restored = restore(average)
    return restored if isinstance(restored, Tensor) else average


class Ema(Wrapper):
    _keys = ("ema",)

    def __init__(self, optimizer: Optimizer, decay: Hyper) -> None:
        super().__init__(optimizer)
        self._decay = checked("decay", decay, below=1)

    def __repr__(self) -> str:
        return f"ema({self._inner!r}, decay={self._decay!r})"

    def _init(self, params: Tree, restore: Restore) -> State:
        return self._joined(self._inner._init(params, restore), _as_given(frozen(params)._map(_started), restore))

    def _step(self, params: Tree, grads: Tree, state: State, restore: Restore) -> tuple[Tree, State]:
        inner, average = self._split(state)
        average, weight = as_tree(average)[0], 1 - at_step("decay", self._decay, inner["step"])
        check_made_for(params, average, "ema")
        new, inner = self._inner._step(params, grads, inner, restore)
        average = map_members(_followed, weight, frozen(new), packed_as(new, average))
        return new, self._joined(inner, _as_given(average, restore))


def ema(optimizer: Optimizer, decay: Hyper) -> Optimizer:
    """Keep an exponential moving average of the parameters, which often evaluates better than they do.

    >>> opt, w = tdfunc.optim.ema(tdfunc.optim.sgd(1.0), decay=0.9), torch.zeros(1)
    >>> w, state = opt.step(w, torch.ones(1), opt.init(w))
    >>> w, state["ema"]
    (tensor([-1.]), tensor([-0.1000]))

    Args:
        optimizer: Takes the steps.
        decay: The share of the average that each call of `step` keeps: a number below 1, a tensor with one for each
            member, or a schedule.

    Returns:
        An optimizer that adds `"ema"` to the state. It starts at the parameters and has all their keys. Floats are
        averaged in at least single precision, and other leaves are copied.
    """
    return Ema(optimizer, decay)
