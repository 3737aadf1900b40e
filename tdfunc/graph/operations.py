"""The operations that a graph has besides torch's own."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from tdfunc.graph.steps import map_arguments, tensors_among
from tdfunc.typing import Shape

FAILED_CHECK = "a check of values failed, such as that of a distribution's parameters or of its support"


def copy(value: Tensor) -> Tensor:
    """`value`, broadcast and converted to fit the step's result."""
    return value


def overwrite(whole: Tensor, value: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """A copy of a buffer, with `value` in the given view of it."""
    result = whole.clone()
    result.as_strided(shape, strides, offset).copy_(value)
    return result


def reinterpret(whole: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of a buffer as another dtype. If that has another width, the result is flat."""
    return (whole if whole.itemsize == dtype.itemsize else whole.as_strided([whole.numel()], [1])).view(dtype)


def require_true(valid: Tensor) -> None:
    """A check of values, as `torch.distributions` makes them, put off until there are values."""
    if not valid.all():
        raise ValueError(FAILED_CHECK)


def any_member(flags: Tensor) -> Tensor:
    """Whether any member of the running `vmap`s still needs a step of a loop, or a case of a branch.

    Running that for members that do not need it changes nothing, so a share of the members may ask this of itself.
    """
    return flags.any()


@dataclasses.dataclass(frozen=True)
class Effect:
    """Python code that a graph calls for what it does, with tensors that it must copy in order to keep.

    A `"callback"` is the user's, and must see all members, in order. A `"failure"` always raises, and says which
    member was the first to fail. `"progress"` is given only the number of a step, so one share of the members will do.
    """

    kind: Literal["callback", "failure", "progress"]
    run: Callable[..., None]

    def __call__(self, *tensors: Tensor) -> None:
        self.run(*tensors)


@dataclasses.dataclass(frozen=True)
class OnCopies:
    """An operation that writes into some arguments, made pure. It returns their new values, and then its own result."""

    op: Callable[..., Any]
    #: The positions and keywords of those arguments.
    written: tuple[int | str, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        copies = {place: map_arguments(torch.clone, Tensor, given[place]) for place in self.written}
        given |= copies
        result = self.op(*[given[i] for i in range(len(args))], **{name: given[name] for name in kwargs})
        return [*tensors_among(copies), result]
