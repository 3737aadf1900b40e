"""Which arguments of torch's operators are indices or divisors, and which of their values are invalid."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        size = given["num_weights"] if "num_weights" in given else len(given.get("weight", source))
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
