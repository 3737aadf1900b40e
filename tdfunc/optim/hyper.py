"""Hyperparameters: numbers, tensors with one value for each member, and functions of the step."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tdfunc._torch import is_vmapped
from tdfunc.core.rows import broadcasts
from tdfunc.errors import MismatchError
from tdfunc.typing import Shape

Value: TypeAlias = float | Tensor
Hyper: TypeAlias = Value | Callable[[Tensor], Value]


def check_range(name: str, value: Hyper, below: float = math.inf) -> None:
    """Refuse a hyperparameter outside `[0, below)`, where its values can be read."""
    if callable(value):
        return
    if not isinstance(value, (int, float, Tensor)):
        raise TypeError(f"{name} is a number, a tensor or a function of the step, not a {type(value).__name__}.")
    if isinstance(value, Tensor) and (torch.compiler.is_compiling() or is_vmapped(value) or value.is_meta):
        return
    inside = (value >= 0) & ((value < below) | (below == math.inf))
    if not (inside.all() if isinstance(inside, Tensor) else inside):
        raise ValueError(f"{name} must be at least 0{'' if below == math.inf else f' and below {below}'}, not {value}.")


def is_zero(value: Any) -> bool:
    """Whether a term can be left out for all members and steps."""
    return isinstance(value, (int, float)) and value == 0


def precise(x: Tensor) -> Tensor:
    """`x` in the widest float of its device. There is one such number for each member, so this costs nothing."""
    return x.to(torch.float32 if x.device.type == "mps" else torch.float64)


def for_members(name: str, value: Value, batch: Shape, device: torch.device) -> Value:
    """A number as it is, or a tensor with the batch size."""
    if not isinstance(value, Tensor):
        return value
    if not broadcasts(tuple(value.shape), batch):
        raise MismatchError(
            f"{name} has the shape {list(value.shape)}, but the batch size is {list(batch)}. Give one value for each "
            f"member. Inside vmap, map over {name} too, and make the optimizer there."
        )
    return precise(value.to(device)).expand(batch)


def at_step(name: str, value: Hyper, step: Tensor) -> Value:
    """The value of a hyperparameter once `step` steps have been taken."""
    if callable(value):
        try:
            value = value(step)
        except RuntimeError as error:
            error.add_note(
                f"The schedule for {name} gets a tensor, with a step for each member. Branch with torch.where."
            )
            raise
    return for_members(name, value, tuple(step.shape), step.device)
