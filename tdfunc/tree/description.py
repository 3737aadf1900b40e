"""Describing a tree: its batch size, names, device, dtype and size in memory. No tensor's data is read."""

import math
from typing import overload

import torch
from torch import Tensor

from tdfunc.core.batch import stated_batch
from tdfunc.core.node import Node
from tdfunc.core.traverse import tensors_in, walk
from tdfunc.typing import Dim


class Describing(Node):
    """The properties and methods that describe a tree as a whole."""

    @property
    def batch_size(self) -> torch.Size:
        """The dims that lead the shape of every leaf."""
        return torch.Size(stated_batch(self))

    @property
    def shape(self) -> torch.Size:
        """The same as `batch_size`."""
        return torch.Size(stated_batch(self))

    @property
    def ndim(self) -> int:
        """The number of batch dims."""
        return len(self._batch)

    @property
    def batch_dims(self) -> int:
        """The same as `ndim`."""
        return len(self._batch)

    def dim(self) -> int:
        """Count the batch dims.

        Returns:
            The same as `ndim`.
        """
        return len(self._batch)

    ndimension = dim

    def numel(self) -> int:
        """Count the rows. `param_count` counts the elements of the tensors.

        Returns:
            The product of the batch size.
        """
        return math.prod(stated_batch(self))

    @overload
    def size(self) -> torch.Size: ...
    @overload
    def size(self, dim: Dim) -> int: ...
    def size(self, dim: Dim | None = None) -> torch.Size | int:
        """The size of the batch.

        Args:
            dim: One batch dim, by position or by name.

        Returns:
            The size of that dim, or without one the whole batch size.
        """
        return self.batch_size if dim is None else stated_batch(self)[self._dim(dim)]

    @property
    def depth(self) -> int:
        """How many children lie above the deepest leaf. A flat tree has the depth 0."""
        return max([0] + [len(path) - 1 for path, _ in walk(self)])

    @property
    def names(self) -> list[str | None]:
        """A name or `None` for each batch dim."""
        return list(self._names or (None,) * len(self._batch))

    @property
    def device(self) -> torch.device | None:
        """The device given to the constructor or to `to`, to which new entries move. `None` if none was given."""
        return self._device

    @property
    def is_cpu(self) -> bool:
        """Whether `device` is the CPU. As in tensordict, a tree with no `device` says no, wherever its leaves are."""
        return self._device is not None and self._device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether `device` is a CUDA device."""
        return self._device is not None and self._device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether `device` is the meta device."""
        return self._device is not None and self._device.type == "meta"

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the tensors, or `None` if there are none. If they differ, an `AttributeError` lists them."""
        dtypes = {leaf.dtype: path for path, leaf in walk(self) if getattr(leaf, "dtype", None) is not None}
        if len(dtypes) > 1:
            listed = ", ".join(f"{dtype} at {path}" for dtype, path in dtypes.items())
            raise AttributeError(f"the leaves have several dtypes: {listed}. Ask one leaf, or convert with to(dtype).")
        return next(iter(dtypes), None)

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires gradients."""
        return any([isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in walk(self)])

    def is_contiguous(self) -> bool:
        """`Tensor.is_contiguous` for the whole tree.

        Returns:
            Whether every tensor is contiguous.
        """
        return all([x.is_contiguous() for x in tensors_in(self)])

    def is_floating_point(self) -> bool:
        """`Tensor.is_floating_point` for the whole tree.

        Returns:
            Whether every tensor has a floating-point dtype.
        """
        return all([x.is_floating_point() for x in tensors_in(self)])

    def _counted(self, count_duplicates: bool) -> list[Tensor]:
        tensors = tensors_in(self)
        return tensors if count_duplicates else list({id(x): x for x in tensors}.values())

    def param_count(self, *, count_duplicates: bool = True) -> int:
        """Count the elements of all tensors.

        >>> tdfunc.freeze({"w": torch.zeros(3, 2), "b": torch.zeros(3)}).param_count()
        9

        Args:
            count_duplicates: Count a tensor that is under several keys, as a tied weight is, once for each.

        Returns:
            The sum of their `numel()`.
        """
        return sum([x.numel() for x in self._counted(count_duplicates)])

    def bytes(self, *, count_duplicates: bool = True) -> int:
        """Measure the tensors. Constants and columns do not count.

        Args:
            count_duplicates: Count a tensor that is under several keys once for each.

        Returns:
            The size of their elements in bytes.
        """
        return sum([x.numel() * x.element_size() for x in self._counted(count_duplicates)])

    def __len__(self) -> int:
        return stated_batch(self)[0] if self._batch else 0

    def __bool__(self) -> bool:
        raise RuntimeError("a tree has no truth value. Use tree.is_empty(), tree.all(), tree.any() or `is not None`.")
