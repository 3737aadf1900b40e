"""The attributes and methods that tensors have for autograd."""

from typing import Self

from torch import Tensor

from tdfunc.core.traverse import divide
from tdfunc.leaves.base import Viewing
from tdfunc.mutable.writable import Writable


class Autograd(Writable):
    """Autograd's attributes, for all tensors of a tree at once."""

    @property
    def data(self) -> Self:
        """A tree of each tensor's `.data`: the same memory, which autograd does not watch."""
        return self._map(Viewing(lambda x: x.data))

    @property
    def grad(self) -> Self | None:
        """A tree of the gradients that exist, or `None` if none does."""
        having = divide(self, lambda _, leaf: isinstance(leaf, Tensor) and leaf.grad is not None)[0]
        return None if having.is_empty() else having._map(lambda x: x.grad)  # type: ignore[arg-type,return-value]

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on every floating-point tensor."""
        if self._frozen:
            raise self._frozen_error()
        self._map(lambda x: x.requires_grad_(requires_grad) if x.is_floating_point() or x.is_complex() else x)
        return self
