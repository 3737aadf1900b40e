"""Layers that give a normal distribution its location and its positive scale."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tdfunc.core.batch import as_batch
from tdfunc.errors import MismatchError
from tdfunc.typing import Device

_SCALE_MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": torch.nn.functional.softplus,
    "exp": torch.exp,
    "expln": lambda x: torch.where(x <= 0, x.clamp_max(0).exp(), x.clamp_min(0).log1p() + 1),
    "relu": torch.relu,
    "none": lambda x: x,
}


def _biased_softplus(name: str) -> tuple[float, float]:
    """The shift and the floor that the name `"biased_softplus_B_M"` stands for."""
    numbers = [float(part) for part in name.split("_")[2:]]
    at_zero, floor = numbers + [1.0, 0.01][len(numbers) :]
    return at_zero - floor + math.log(-math.expm1(floor - at_zero)), floor


class PositiveScale(torch.nn.Module):
    """What the two layers share: a function, chosen by name, that makes a scale positive."""

    def __init__(self, scale_mapping: str, scale_lb: float) -> None:
        super().__init__()
        self.scale_mapping, self.scale_lb = scale_mapping, scale_lb
        if scale_mapping.startswith("biased_softplus"):
            self._shift, self._floor = _biased_softplus(scale_mapping)
        elif scale_mapping not in _SCALE_MAPPINGS:
            raise ValueError(f"scale_mapping is one of {[*_SCALE_MAPPINGS, 'biased_softplus']}, not {scale_mapping!r}.")

    def _positive(self, scale: Tensor) -> Tensor:
        if self.scale_mapping in _SCALE_MAPPINGS:
            scale = _SCALE_MAPPINGS[self.scale_mapping](scale)
        else:
            scale = torch.nn.functional.softplus(scale + self._shift) + self._floor
        return scale.clamp_min(self.scale_lb)


class NormalParamExtractor(PositiveScale):
    """Splits the last dim of a tensor in two: a location, and a scale that is made positive.

    >>> tdfunc.nn.NormalParamExtractor()(torch.tensor([3.0, 0.0]))
    (tensor([3.]), tensor([1.]))

    Args:
        scale_mapping: `"softplus"`, `"exp"`, `"expln"`, `"relu"`, `"none"`, or `"biased_softplus_B_M"`: a softplus
            that is `B` at zero and never below `M`. Left out, `B` is 1 and `M` is 0.01.
        scale_lb: The least scale.
    """

    def __init__(self, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__(scale_mapping, scale_lb)

    def forward(self, tensor: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Split `tensor`.

        Args:
            tensor: Has a last dim of even size.
            others: Passed through.

        Returns:
            `(loc, scale, *others)`.
        """
        if tensor.shape[-1] % 2:
            raise ValueError(f"the last dim of {list(tensor.shape)} is odd, so it does not split into loc and scale.")
        loc, scale = tensor.chunk(2, -1)
        return loc, self._positive(scale), *others


class AddStateIndependentNormalScale(PositiveScale):
    """Takes a location, and adds a learned scale that does not depend on it.

    >>> tdfunc.nn.AddStateIndependentNormalScale(2, make_param=False)(torch.tensor([3.0, 4.0]))
    (tensor([3., 4.]), tensor([1., 1.]))

    Args:
        scale_shape: The last dims of the location. By default all elements share one scale.
        scale_mapping: The name of the function that makes the scale positive; see `NormalParamExtractor`.
        scale_lb: The least scale.
        device: Where to keep the scale.
        make_param: With `False`, the scale is a buffer and is not learned.
        init_value: Its first value, before `scale_mapping`.
    """

    def __init__(
        self,
        scale_shape: int | Sequence[int] | None = None,
        *,
        scale_mapping: str = "exp",
        scale_lb: float = 1e-4,
        device: Device | None = None,
        make_param: bool = True,
        init_value: float = 0.0,
    ) -> None:
        super().__init__(scale_mapping, scale_lb)
        self.scale_shape = torch.Size(() if scale_shape is None else as_batch(scale_shape))
        scale = torch.full(self.scale_shape, float(init_value), device=device)
        self.state_independent_scale = torch.nn.Parameter(scale) if make_param else torch.nn.Buffer(scale)

    def forward(self, loc: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Add the scale.

        Args:
            loc: The location, whose shape ends in `scale_shape`.
            others: Passed through.

        Returns:
            `(loc, scale, *others)`, where the scale has the location's shape.
        """
        if loc.shape[loc.ndim - len(self.scale_shape) :] != self.scale_shape:
            raise MismatchError(f"the shape {list(loc.shape)} does not end in scale_shape, {list(self.scale_shape)}.")
        return loc, self._positive(self.state_independent_scale.expand_as(loc)), *others
