"""Hyperparameters: numbers, tensors with one value for each member, and schedules."""

import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc._torch import is_transformed, is_vmapped
from tdfunc.core.numbers import widest_float
from tdfunc.core.rows import broadcasts
from tdfunc.errors import MismatchError
from tdfunc.tracing.context import is_recording
from tdfunc.typing import Shape

#: One number for all members, or a tensor with a number for each.
Value: TypeAlias = float | Tensor
#: A value, or a function that gives one for the number of steps taken.
Hyper: TypeAlias = Value | Callable[[Tensor], Value]
H = TypeVar("H")

#: For each hyperparameter tensor on the CPU and each other device: the values that were last copied, and their copy.
_COPIES = WeakIdKeyDictionary()


class Schedule:
    """What `linear_warmup` and `cosine_decay` return. Optimizers read it in double precision."""

    def __init__(self, name: str, formula: Callable[..., Tensor], *arguments: Hyper) -> None:
        self._name, self._formula, self._arguments = name, formula, arguments

    def __call__(self, step: Tensor | int) -> Tensor:
        """The value once `step` steps have been taken, in the default dtype."""
        return self._precise(step).to(torch.get_default_dtype())

    def _precise(self, step: Tensor | int) -> Tensor:
        return self._formula(*self._arguments, step)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(map(repr, self._arguments))})"


def checked(name: str, value: H, least: float = 0, below: float = math.inf) -> H:
    """A hyperparameter as optimizers keep it. Raises if its values can be read and lie outside `[least, below)`."""
    number = value.item() if isinstance(value, np.generic) else value
    if callable(number):
        return value
    if not isinstance(number, (int, float, Tensor)):
        raise TypeError(f"{name} is a number, a tensor or a function of the step, not a {type(value).__name__}.")
    if isinstance(number, Tensor) and (is_recording() or is_vmapped(number) or number.is_meta):
        return value
    inside = (number >= least) & ((number < below) | (below == math.inf))
    if not (inside.all() if isinstance(inside, Tensor) else inside):
        limits = [f"at least {least}"] * (least > -math.inf) + [f"below {below:g}"] * (below < math.inf)
        raise ValueError(f"{name} must be {' and '.join(limits) or 'a number'}, not {value}.")
    return number  # type: ignore[return-value]


def is_zero(value: object) -> bool:
    """Whether a term can be left out for all members and steps."""
    return isinstance(value, (int, float)) and value == 0


def precise(x: Tensor) -> Tensor:
    """`x` in the widest float of its device. It has only one number for each member, so this costs little."""
    return x.to(widest_float(x.device))


def on_device(value: Tensor, device: torch.device) -> Tensor:
    """`value.to(device)`. A copy from the CPU waits for the device, so it is made again only if the values change."""
    if value.device == device:
        return value
    if is_recording() or not value.is_cpu or value.requires_grad or torch.func.debug_unwrap(value) is not value:
        return value.to(device)
    copies = _COPIES.setdefault(value, {})
    if device in copies and torch.equal(copies[device][0], value):
        return copies[device][1]
    if is_transformed():  # a tensor that is made inside a transform must not outlive it
        return value.to(device)
    with torch.inference_mode(False):
        copies[device] = value.clone(), value.to(device)
    return copies[device][1]


def evaluated(name: str, value: Hyper, step: Tensor) -> Value:
    """A hyperparameter's value once `step` steps have been taken. A tensor comes on the device of `step`."""
    if isinstance(value, Schedule):
        return value._precise(step)
    if callable(value):
        try:
            value = value(step)
        except RuntimeError as error:
            error.add_note(
                f"The schedule for {name} gets a tensor, with a step for each member. Branch with torch.where."
            )
            raise
    return on_device(value, step.device) if isinstance(value, Tensor) else value


def misshapen(name: str, value: Tensor, batch: Shape) -> MismatchError:
    """The error for a tensor that does not have a value for each member."""
    return MismatchError(
        f"{name} has the shape {list(value.shape)}, but the batch size is {list(batch)}. Give one value for each "
        f"member, and the parameters as a tree whose batch dims count the members. Inside vmap, map over {name} too, "
        "and make the optimizer there."
    )


def _check_dims(name: str, value: Tensor, batch: Shape) -> None:
    """On a grid of members, fewer dims could mean the first ones, as for a mask, or the last ones, as in torch."""
    if value.ndim < len(batch) and value.numel() != 1:
        raise MismatchError(
            f"{name} has the shape {list(value.shape)}, and the batch size {list(batch)} has more dims, so it is not "
            "clear which are meant. Give it a size of 1 along the others, as in values[:, None] or values[None, :]."
        )


def for_members(name: str, value: Value, batch: Shape, device: torch.device) -> Value:
    """A number as it is, or a tensor expanded to the batch size. Floats come in double precision."""
    if not isinstance(value, Tensor):
        return value
    _check_dims(name, value, batch)
    if not broadcasts(tuple(value.shape), batch):
        raise misshapen(name, value, batch)
    value = on_device(value, device)
    value = precise(value) if value.is_floating_point() else value
    return value if value.shape == batch else value.expand(batch)


def at_step(name: str, value: Hyper, step: Tensor) -> Value:
    """A hyperparameter once `step` steps have been taken: a number, or a precise tensor shaped like `step`."""
    if isinstance(value, (int, float)):
        return value
    value = for_members(name, evaluated(name, value, step), tuple(step.shape), step.device)
    return precise(value) if isinstance(value, Tensor) and not value.is_floating_point() else value


# Hyperparameters that change with the step. Each argument may be a tensor with one value for each member.


def _argument(name: str, value: Hyper, step: Tensor) -> Value:
    """An argument of a schedule, as a number or a precise tensor that broadcasts with `step`."""
    value = evaluated(name, value, step)
    if not isinstance(value, Tensor):
        return value
    if any([size != 1 for size in step.shape[-value.ndim :]]):  # `steps[:, None]` leaves room for the members, to plot
        _check_dims(name, value, tuple(step.shape))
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
