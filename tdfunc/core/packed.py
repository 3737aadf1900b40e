"""The packed form of a node: one buffer for each dtype and device, read through views."""

import math
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

import torch

from tdfunc.core.entry import Names, Shape
from tdfunc.core.private import transform_level


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether autograd, or a transform at any level, may differentiate `tensor`."""
    while not tensor.requires_grad:
        inner = tensor if torch.compiler.is_compiling() else torch.func.debug_unwrap(tensor, recurse=False)
        if inner is tensor:
            return False
        tensor = inner
    return True


class Layout:
    """Where each leaf of a packed tree lies. Trees whose layouts have equal `signature` pair up buffer by buffer.

    Attributes:
        plan: For each key, `(part, slot)` for a slice of a buffer, `(part, None)` for an entry that is kept whole, or
            `(blank, plan)` for a child. `blank` is an empty node that has only the child's own batch dims.
        shapes: For each buffer, what follows the root's batch size in the shapes of its leaves.
    """

    def __init__(self, plan: dict[str, Any], shapes: dict[str, list[Shape]], signature: str) -> None:
        self.plan, self.shapes, self.signature = plan, shapes, signature
        self.sizes = {part: [math.prod(shape) for shape in group] for part, group in shapes.items()}
        self.has_scalars = any(() in group for group in shapes.values())


class Packed:
    """Stands in for the dict of a frozen node. `parts` has the tree's batch dims, so any batch operation applies."""

    def __init__(self, layout: Layout, parts: dict[str, Any], batch: Shape, names: Names | None, device: Any) -> None:
        self.layout, self.parts = layout, parts
        self.batch, self.names, self.device = batch, names, device
        self._cache: tuple[int | None, dict[str, Any]] | None = None

    def views(self) -> dict[str, Any]:
        """The node's entries."""
        if torch.compiler.is_compiling():
            return self._build()
        # Views belong to the transform in which they were made, and must track gradients whoever reads them first.
        cache, level = self._cache, transform_level()
        if cache is None or cache[0] != level:
            with torch.inference_mode(False), torch.enable_grad():
                self._cache = cache = level, self._build()
        return cache[1]

    def _build(self) -> dict[str, Any]:
        slices = {}
        for part, shapes in self.layout.shapes.items():
            pieces = self.parts[part].split_with_sizes(self.layout.sizes[part], -1)
            slices[part] = [x if len(s) == 1 else x.view(self.batch + s) for x, s in zip(pieces, shapes, strict=True)]
        return self._entries(self.layout.plan, slices)

    def _entries(self, plan: dict[str, Any], slices: dict[str, list[torch.Tensor]]) -> dict[str, Any]:
        data = {}
        for key, (source, place) in plan.items():
            if not isinstance(source, str):
                names = None
                if self.names or source._names:
                    names = (self.names or (None,) * len(self.batch)) + (source._names or (None,) * len(source._batch))
                data[key] = source._like(self._entries(place, slices), self.batch + source._batch, names)
                data[key]._device = self.device
            elif place is not None:
                data[key] = slices[source][place]
            elif source in self.parts:
                data[key] = self.parts[source]
        return data

    def __getitem__(self, key: str) -> Any:
        return self.views()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.views()

    def __iter__(self) -> Iterator[str]:
        return iter(self.views())

    def __len__(self) -> int:
        return len(self.views())

    def get(self, key: str, default: Any = None) -> Any:
        return self.views().get(key, default)

    def keys(self) -> KeysView[str]:
        return self.views().keys()

    def values(self) -> ValuesView[Any]:
        return self.views().values()

    def items(self) -> ItemsView[str, Any]:
        return self.views().items()

    def copy(self) -> dict[str, Any]:
        return self.views().copy()
