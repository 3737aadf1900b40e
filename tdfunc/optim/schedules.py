"""Hyperparameters that change with the step. Each argument may be a tensor with one value for each member."""

import math

import torch
from torch import Tensor

from tdfunc.optim.hyper import Hyper, Schedule, Value, checked, evaluated, misshapen, precise


def _argument(name: str, value: Hyper, step: Tensor) -> Value:
    """An argument of a schedule, as a number or a precise tensor that broadcasts with `step`."""
    value = evaluated(name, value, step)
    if not isinstance(value, Tensor):
        return value
    if any([a != b and 1 not in (a, b) for a, b in zip(value.shape[::-1], step.shape[::-1], strict=False)]):
        raise misshapen(name, value, tuple(step.shape))
    return precise(value)


def _progress(done: Tensor, steps: Value) -> Tensor:
    """The part of `steps` that is `done`, from 0 to 1."""
    return torch.where(done >= steps, 1.0, precise(done) / (steps + (steps == 0)))


def _warmup(value: Hyper, steps: Value, step: Tensor | int) -> Tensor:
    step = torch.as_tensor(step)
    steps = _argument("steps", steps, step)
    after = (step - steps).clamp_min(0).long()
    return _argument("value", value, after) * _progress(step + 1, steps)


def _cosine(value: Value, steps: Value, final: Value, step: Tensor | int) -> Tensor:
    step = torch.as_tensor(step)
    value, final = _argument("value", value, step), _argument("final", final, step)
    angle = math.pi * _progress(step, _argument("steps", steps, step))
    return final + (value - final) * (1 + torch.cos(angle)) / 2


def linear_warmup(value: Hyper, steps: int | Tensor) -> Schedule:
    """A schedule that rises evenly to `value` over the first `steps` steps.

    >>> lr = tdfunc.optim.linear_warmup(tdfunc.optim.cosine_decay(1.0, steps=2), steps=2)
    >>> [round(float(lr(step)), 3) for step in range(6)]
    [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]

    Args:
        value: A number, a tensor with one for each member, or another schedule, which starts once the warm-up is over.
        steps: The length of the warm-up, for all members or for each.

    Returns:
        A function from the number of steps taken, an int or a tensor, to a tensor of the default dtype.
    """
    return Schedule("linear_warmup", _warmup, value, checked("steps", steps))


def cosine_decay(value: Value, steps: int | Tensor, final: Value = 0.0) -> Schedule:
    """A schedule that falls from `value` to `final` along half a cosine, and stays there.

    >>> lr = tdfunc.optim.cosine_decay(torch.tensor([0.1, 0.2]), steps=100)
    >>> lr(50)
    tensor([0.0500, 0.1000])

    Args:
        value: The value at the first step: a number, or a tensor with one for each member.
        steps: How many steps the fall takes, for all members or for each.
        final: The value from then on, for all members or for each.

    Returns:
        A function from the number of steps taken, an int or a tensor, to a tensor of the default dtype.
    """
    return Schedule("cosine_decay", _cosine, value, checked("steps", steps), final)
