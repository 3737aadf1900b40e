"""New trees with the keys and feature shapes of an existing one."""

from collections.abc import Sequence
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import Tensor

from tdfunc.core.batch import as_device, as_sizes, relabel
from tdfunc.core.node import Node
from tdfunc.core.pairwise import map_rebatched
from tdfunc.core.rows import filler
from tdfunc.core.traverse import divide
from tdfunc.leaves.coded import Coded
from tdfunc.typing import Device


class TensorOptions(TypedDict, total=False):
    """The keywords of torch's `new_*` methods. By default each leaf keeps its dtype and device."""

    dtype: torch.dtype | None
    device: Device | None
    requires_grad: bool
    layout: torch.layout
    pin_memory: bool


class Creating(Node):
    """Each method is the tensor's of that name, where the size is the new batch size.

    Constants stay, columns hold `None`, and ragged rows are absent.
    """

    def _on(self, device: Device | None) -> Self:
        return self if device is None else relabel(self, None, as_device(device))

    def _filled(self, size: Sequence[Any], value: complex | None, options: TensorOptions) -> Self:
        return filler(self, self._batch, as_sizes(size), value, **options)._on(options.get("device"))

    def new_zeros(self, *size: int | Sequence[int], **options: Unpack[TensorOptions]) -> Self:
        """A tree of zeros with the same keys and feature shapes, and the batch size `size`.

        >>> tdfunc.freeze({"x": torch.ones(2, 5)}, [2]).new_zeros(3, 4)["x"].shape
        torch.Size([3, 4, 5])
        """
        return self._filled(size, 0, options)

    def new_ones(self, *size: int | Sequence[int], **options: Unpack[TensorOptions]) -> Self:
        """A tree of ones with the same keys and feature shapes, and the batch size `size`."""
        return self._filled(size, 1, options)

    def new_empty(self, *size: int | Sequence[int], **options: Unpack[TensorOptions]) -> Self:
        """A tree of uninitialised tensors with the same keys and feature shapes, and the batch size `size`."""
        return self._filled(size, None, options)

    def new_full(self, size: int | Sequence[int], fill_value: complex, **options: Unpack[TensorOptions]) -> Self:
        """A tree full of `fill_value`, with the same keys and feature shapes, and the batch size `size`."""
        return self._filled([size], fill_value, options)

    def new_tensor(self, data: object, **options: Unpack[TensorOptions]) -> Self:
        """Copy `data` into each leaf's dtype and device.

        Args:
            data: A tensor, an array or numbers, for every leaf; or a tree with the same keys, for each leaf its own.
            options: The keywords of `Tensor.new_tensor`.

        Returns:
            A tree whose batch size is the shape of `data`. It has no columns or ragged rows.
        """

        def copy(leaf: Tensor, source: Any = data) -> Tensor:
            if not isinstance(source, Tensor):
                return leaf.new_tensor(source, **options)  # type: ignore[misc]
            with torch.no_grad():
                blank = leaf.new_empty(source.shape, **options)
                return blank.copy_(source)

        trees: list[Any] = [
            divide(tree, lambda _, leaf: isinstance(leaf, Coded))[1] for tree in (self, data) if isinstance(tree, Node)
        ]
        batch = data._batch if isinstance(data, Node) else tuple(torch.as_tensor(data).shape)
        return map_rebatched(copy, trees, None, batch, False)._on(options.get("device"))
