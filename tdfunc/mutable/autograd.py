"""The attributes and methods that tensors have for autograd."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from tdfunc._torch import view_base
from tdfunc.core.node import Node
from tdfunc.core.pairwise import map_nodes
from tdfunc.core.traverse import divide, tensors_in, walk
from tdfunc.errors import MismatchError
from tdfunc.leaves.entry import Viewing
from tdfunc.leaves.ragged import Ragged
from tdfunc.mutable.writable import Writable
from tdfunc.tree.base import Tree


def _tensors(entry: object) -> list[Tensor]:
    """The tensors of an entry. Unlike `tensors_in`, it gives those behind ragged rows, and not slices of them."""
    if isinstance(entry, Node):
        return [x for _, leaf in walk(entry) for x in _tensors(leaf)]
    if isinstance(entry, Ragged):
        return [x for block, _ in entry._samples() for x in _tensors(block)]
    return [] if entry is None else tensors_in(entry)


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
        """Set `requires_grad` on every floating-point tensor.

        Args:
            requires_grad: The value to set.

        Returns:
            This tree.
        """
        if self._frozen:
            raise self._frozen_error()
        self._map(lambda x: x.requires_grad_(requires_grad) if x.is_floating_point() or x.is_complex() else x)
        return self

    def detach_(self) -> Self:
        """Take every tensor out of autograd's graph. A view, which torch cannot detach in place, is replaced.

        Returns:
            This tree.
        """
        if self._frozen:
            raise self._frozen_error()
        tracked = {path: leaf for path, leaf in walk(self) if any([x.requires_grad for x in _tensors(leaf)])}
        views = [path for path, leaf in tracked.items() if not isinstance(leaf, Tensor) or view_base(leaf) is not None]
        self.update(self.select(*views).detach())
        for path, leaf in tracked.items():
            if path not in views:
                leaf.detach_()
        return self

    def zero_grad(self, set_to_none: bool = True) -> Self:
        """Clear the gradient of every tensor.

        Args:
            set_to_none: Remove the gradients, rather than fill them with zeros.

        Returns:
            This tree.
        """
        for x in _tensors(self):
            if (x.is_leaf or x.retains_grad) and x.grad is not None:
                x.grad = None if set_to_none else x.grad.detach().zero_()
        return self

    def backward(
        self,
        gradient: Tree | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tree | Sequence[Tensor] | None = None,
    ) -> None:
        """One backward pass from all tensors that require gradients, as from a tree of losses.

        >>> w = torch.tensor(2.0, requires_grad=True)
        >>> tdfunc.TensorDict(fit=w * w, decay=w / 2).backward()
        >>> w.grad
        tensor(4.5000)

        Args:
            gradient: The gradient of each such tensor. Without it, each must have one element.
            retain_graph: Keep the graph for another pass.
            create_graph: Build the graph of the derivative.
            inputs: The only tensors whose `grad` is to be added to.
        """
        tracked = divide(self, lambda _, leaf: any([x.requires_grad for x in _tensors(leaf)]))[0]
        outputs: list[Tensor] = []
        cotangents: list[Tensor] = []

        def note(output: Tensor, cotangent: Tensor | None = None) -> Tensor:
            if cotangent is None and output.numel() != 1:
                raise MismatchError(
                    f"the shape {list(output.shape)} has several elements. Reduce it, or pass gradient."
                )
            outputs.append(output)
            cotangents.append(torch.ones_like(output) if cotangent is None else cotangent)
            return output

        paths = [path for path, _ in walk(tracked)]
        if not paths:
            raise RuntimeError("backward: no tensor of this tree requires gradients.")
        map_nodes(note, [tracked.select(*paths)] + ([] if gradient is None else [gradient.select(*paths)]))
        targets = [x for x in _tensors(inputs) if x.requires_grad] if isinstance(inputs, Tree) else inputs
        torch.autograd.backward(outputs, cotangents, retain_graph, create_graph, inputs=targets)
