"""Hyperparameters that change with the step. Each argument may be a tensor with one value for each member."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tdfunc.optim.hyper import Hyper, Value, at_step, check_range, precise

Schedule = Callable[[Tensor | int], Tensor]


def _progress(done: Tensor, steps: Value) -> Tensor:
    """The part of `steps` that is `done`, from 0 to 1."""
    return torch.where(done >= steps, 1.0, precise(done) / (steps + (steps == 0)))


def _members(step: Tensor | int, *values: Hyper) -> Tensor:
    """`step` with one entry for each member, if it is a plain number."""
    if isinstance(step, Tensor):
        return step
    return torch.full(torch.broadcast_shapes(*[v.shape for v in values if isinstance(v, Tensor)]), step)


def _warmup(value: Hyper, steps: Value, step: Tensor | int) -> Tensor:
    step = _members(step, value, steps)
    steps = at_step("steps", steps, step)
    after = (step - steps).clamp_min(0).long()
    return at_step("value", value, after) * _progress(step + 1, steps)


def _cosine(value: Value, steps: Value, final: Value, step: Tensor | int) -> Tensor:
    step = _members(step, value, steps, final)
    value, steps, final = at_step("value", value, step), at_step("steps", steps, step), at_step("final", final, step)
    return final + (value - final) * (1 + torch.cos(math.pi * _progress(step, steps))) / 2


def linear_warmup(value: Hyper, steps: int | Tensor) -> Schedule:
    """Rise evenly to `value` over the first `steps` steps. If `value` is a schedule, it starts once those are over.

    >>> lr = tdfunc.optim.linear_warmup(tdfunc.optim.cosine_decay(1.0, steps=2), steps=2)
    >>> [round(float(lr(step)), 3) for step in range(6)]
    [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    check_range("steps", steps)
    return functools.partial(_warmup, value, steps)


def cosine_decay(value: Value, steps: int | Tensor, final: Value = 0.0) -> Schedule:
    """Fall from `value` to `final` along half a cosine over `steps` steps, and stay there."""
    check_range("steps", steps)
    return functools.partial(_cosine, value, steps, final)
