"""Packing a tree into one buffer for each dtype and device."""

import math
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.entry import Shape
from tdfunc.core.node import N, Node, walk
from tdfunc.core.packed import Layout, Packed


def is_packable(leaf: Any) -> bool:
    """A dense tensor whose type adds no behaviour of its own, as DTensor's does."""
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_quantized:
        return False
    return not hasattr(leaf, "__tensor_flatten__")


class _Packer:
    """Sorts the leaves of one tree into buffers."""

    def __init__(self, batch: Shape) -> None:
        self.batch = batch
        self.groups: dict[str, list[Tensor]] = {}
        self.whole: dict[str, Any] = {}
        self.signature: list[Any] = []

    def plan(self, node: Node) -> dict[str, Any]:
        plan: dict[str, Any] = {}
        n = len(self.batch)
        for key, value in node._data.items():
            # Joins need to know the batch size around a constant, so a finer child that has one stays whole.
            if isinstance(value, Node) and (value._batch == self.batch or all([is_packable(v) for _, v in walk(value)])):
                blank = value._like({}, value._batch[n:], value._names[n:] if value._names else None)
                self.signature.append((key, type(value).__qualname__, id(type(value)), blank._batch, blank._names))
                plan[key] = blank, self.plan(value)
            elif is_packable(value):
                part = f"<packed {value.dtype} leaves on {value.device}>"
                group = self.groups.setdefault(part, [])
                plan[key] = part, len(group)
                group.append(value)
                self.signature.append((key, part, tuple(value.shape[n:])))
            else:
                part = f"entry {len(self.whole)} ({key})"
                plan[key], self.whole[part] = (part, None), value
                self.signature.append((key,))
        self.signature.append(())
        return plan


def pack_node(node: N) -> N:
    """The packed form of a frozen node."""
    batch, n, packer = node._batch, len(node._batch), _Packer(node._batch)
    plan = packer.plan(node)
    shapes = {part: [tuple(x.shape[n:]) for x in group] for part, group in packer.groups.items()}
    parts = {
        part: torch.cat([x.reshape((*batch, math.prod(x.shape[n:]))) for x in group], n)
        for part, group in packer.groups.items()
    }
    layout = Layout(plan, shapes, repr(packer.signature))
    return node._like(Packed(layout, parts | packer.whole, batch, node._names, node._device), batch, node._names)
