"""Changing the batch size, dim names and device of a tree in place."""

from types import EllipsisType
from typing import Self

import torch
from torch import Tensor

from tdfunc.core.batch import as_batch, as_device, as_names, leaf_shapes, longest_batch, rebatch, relabel_, stated_batch
from tdfunc.core.node import N, Node
from tdfunc.core.traverse import walk
from tdfunc.mutable.writable import Writable
from tdfunc.tree.base import Tree
from tdfunc.typing import BatchSize, Device, DimNames


def auto_sized(node: N, batch_dims: int | None) -> N:
    """Each node with the longest batch size that its own leaves allow."""
    sized = rebatch(
        node, (longest_batch(node) if leaf_shapes(node) else node._batch or longest_batch(node))[:batch_dims]
    )
    for key, value in sized._data.items():
        if isinstance(value, Node) and leaf_shapes(value):
            sized._data[key] = auto_sized(value, batch_dims)
    return sized


class BatchMutation(Writable):
    """The setters of what describes the batch. No leaf changes."""

    @property
    def batch_size(self) -> torch.Size:
        """The dims that lead the shape of every leaf. Assign any other that does."""
        return torch.Size(stated_batch(self))

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        self._become(rebatch(self, as_batch(batch_size)))

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Give this tree and each child the longest batch size that fits.

        Args:
            batch_dims: The most dims that a batch size may have.

        Returns:
            This tree.
        """
        return self._become(auto_sized(self, batch_dims))

    @property
    def names(self) -> list[str | None]:
        """A name or `None` for each batch dim. Assign a list, or `None` to drop them."""
        return super().names

    @names.setter
    def names(self, names: DimNames | None) -> None:
        if self._frozen:
            raise self._frozen_error()
        relabel_(self, as_names(names, self._batch) or (None,) * len(self._batch), self._device)

    def rename_(self, *names: str | None, **renames: str | None) -> Self:
        """Name the batch dims in place.

        Args:
            names: A name or `None` for each dim, or just `None` to drop all names.
            renames: The new name for each old one.

        Returns:
            This tree.
        """
        self.names = Tree.rename(self.empty(), *names, **renames).names
        return self

    def refine_names(self, *names: str | EllipsisType | None) -> Self:
        """Name the unnamed batch dims, in place as in tensordict. A frozen record gives a new one.

        Args:
            names: A name or `None` for each dim. An ellipsis stands for several dims.

        Returns:
            This tree.
        """
        if self._frozen:
            return super().refine_names(*names)
        self.names = Tree.refine_names(self.empty(), *names).names
        return self

    @property
    def device(self) -> torch.device | None:
        """The device given to the constructor or to `to`, to which new entries move. `None` if none was given."""
        return self._device

    @device.setter
    def device(self, device: Device | None) -> None:  # Lightning assigns every field of a dataclass, changed or not
        if as_device(device) != self._device:
            raise RuntimeError("a tree's device cannot be assigned. Use tree.to(device), or clear_device_().")

    def clear_device_(self) -> Self:
        """Forget `device`, so that new entries stay where they are.

        Returns:
            This tree.
        """
        if self._frozen:
            raise self._frozen_error()
        relabel_(self, None, None)
        return self

    def auto_device_(self) -> Self:
        """Set `device` to where the tensors are, or to `None` if they are in several places.

        Returns:
            This tree.
        """
        devices = {leaf.device for _, leaf in walk(self) if isinstance(leaf, Tensor)}
        relabel_(self.clear_device_(), None, devices.pop() if len(devices) == 1 else None)
        return self
