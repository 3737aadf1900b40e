"""The operations that a graph has besides torch's own, and the values on which torch's would fail."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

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


_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


class Invalid(NamedTuple):
    """The elements of `argument` on which a call would fail."""

    argument: Tensor
    is_invalid: Tensor
    #: A value on which it would not.
    harmless: int
    error: type[Exception]
    message: str


def _outside(index: Tensor, size: int, wraps: bool, ignored: int | None = None) -> Invalid:
    wide = index.long()
    is_invalid = (wide < -size * wraps) | (wide >= size)
    return Invalid(
        index,
        is_invalid if ignored is None else is_invalid & (wide != ignored),
        0,
        IndexError,
        "an index is out of range",
    )


def invalid_values(op: Any, given: dict[str, Any]) -> Iterator[Invalid]:
    """For a call of an operator with these arguments by name, each index and each integer divisor."""
    name, source, indices = op.__name__.partition(".")[0].lstrip("_"), given.get("self"), given.get("indices")
    if name.startswith("embedding") and isinstance(indices, Tensor):
        size = given["num_weights"] if "num_weights" in given else len(given["weight" if "weight" in given else "self"])
        yield _outside(indices, size, wraps=False)
    elif name in _DIVISIONS and source is not None and isinstance(divisor := given.get("other"), Tensor):
        dtype = torch.result_type(source, divisor)
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        if is_whole and (name != "div" or given.get("rounding_mode")):
            yield Invalid(divisor, divisor == 0, 1, RuntimeError, "an integer was divided by zero")
    elif not isinstance(source, Tensor):
        return
    elif name.startswith("nll_loss"):
        yield _outside(given["target"], source.shape[min(1, source.ndim - 1)], False, given["ignore_index"])
    elif isinstance(indices, (list, tuple)) and "index" in name:
        dim = 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield _outside(index, source.shape[dim], wraps=True)
            dim += index.ndim if is_mask else 1
    elif isinstance(index := given.get("index"), Tensor):
        size = source.shape[given["dim"]] if "dim" in given and source.ndim else source.numel()
        yield _outside(index, size, wraps="dim" not in given or name.startswith("index_fill"))
