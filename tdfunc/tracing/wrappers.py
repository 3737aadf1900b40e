"""The wrappers that `vmap` and `grad` put around a tensor: looking through them, and making a tensor that has them.

Each running transform has a *level*, from 1 for the outermost. Level 0 is ordinary autograd.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.tracing.refusals import CannotLoop


class Kind(NamedTuple):
    """The levels at which a tensor is mapped, and those at which it requires a gradient."""

    mapped: frozenset[int] = frozenset()
    tracked: frozenset[int] = frozenset()

    def union(self, other: "Kind") -> "Kind":
        return Kind(self.mapped | other.mapped, self.tracked | other.tracked)


def layers_of(x: Tensor) -> Iterator[tuple[int, Tensor]]:
    """`x` and each tensor inside it, with its level. Wrappers of transforms that have ended are passed over."""
    while (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        if (level := _torch.level_of(x)) > 0:
            yield level, x
        x = inner
    yield 0, x


def at_level(x: Tensor, level: int) -> Tensor:
    """`x` as the transform at `level` sees it: without the wrappers of the transforms inside that one."""
    return next(layer for own, layer in layers_of(x) if own <= level)


def kind_of(x: Tensor) -> Kind:
    layers = list(layers_of(x))
    mapped = frozenset([level for level, layer in layers if _torch.is_batched(layer)])
    return Kind(mapped, frozenset([level for level, layer in layers if layer.requires_grad and level not in mapped]))


class Transforms:
    """The transforms that were running when this was made."""

    def __init__(self) -> None:
        #: For each level, the size of a `vmap`, or `None` for a `grad`.
        self.sizes: dict[int, int | None] = {}
        for level, name, size in _torch.running_transforms():
            if name not in ("Vmap", "Grad"):
                raise CannotLoop(f"it runs under torch.func's {name.lower()}")
            self.sizes[level] = size
        self.top = max(self.sizes, default=0)
        self.grad_levels = [0, *[level for level, size in self.sizes.items() if size is None]]

    def mapped_sizes(self, kind: Kind) -> list[int]:
        """The dims that lead the shape of the innermost tensor, if `wrap` is to give it this kind."""
        return [size for level, size in self.sizes.items() if size is not None and level in kind.mapped]

    def wrap(self, plain: Tensor, kind: Kind, first_mapped_dim: int = 0) -> Tensor:
        """A plain tensor as one of this kind. It is a leaf at each level at which it is tracked."""
        with _torch.without_transforms():
            x = _torch.require_grad(plain) if 0 in kind.tracked else plain
            for level, size in self.sizes.items():
                if size is None:
                    x = _torch.track_for_grad(x, level) if level in kind.tracked else _torch.wrap_for_grad(x, level)
                elif level in kind.mapped:
                    x = _torch.add_batch_dim(x, first_mapped_dim, level)
        return x


class _MapLike(torch.autograd.Function):
    """The identity on `x`, except that the result is mapped at the levels and in the dims at which `model` is."""

    @staticmethod
    def forward(x: Tensor, model: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, int], x: Tensor, model: Tensor) -> tuple[Tensor, int]:
        own, wanted = in_dims
        x = x.expand(info.batch_size, *x.shape) if own is None else x.movedim(own, 0)
        return _MapLike.apply(x.movedim(0, wanted), model), wanted


def mapped_like(x: Tensor, model: Tensor) -> Tensor:
    """`x`, mapped as `model` is, so that the plain tensors inside both have one shape."""
    return _MapLike.apply(x, model) if kind_of(model).mapped else x


def any_member(flag: Tensor) -> Tensor:
    """Whether a boolean is true for any member of the `vmap`s that map it. The result is not mapped."""
    with _torch.without_transforms():
        return at_level(flag, 0).any()


def leaves_behind(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """The leaves of the autograd graph that made `outputs`."""
    seen, nodes = set(), [x.grad_fn for x in outputs]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            nodes += [parent for parent, _ in node.next_functions]
