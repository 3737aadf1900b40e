"""Packing a tree into one buffer for each dtype and device."""

import math
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.entry import Shape
from tdfunc.core.node import N, Node, walk
from tdfunc.core.packed import Layout, Packed, is_watched
from tdfunc.core.private import transform_level


def is_packable(leaf: Any) -> bool:
    """A dense tensor whose type adds no behaviour of its own, as DTensor's does."""
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_quantized:
        return False
    return not hasattr(leaf, "__tensor_flatten__")


class _Packer:
    """Sorts the leaves of one tree into buffers, in sorted key order, so that the order of insertion does not count."""

    def __init__(self, batch: Shape) -> None:
        self.batch = batch
        self.parts: dict[Any, str] = {}
        self.groups: dict[str, list[Tensor]] = {}
        self.whole: dict[str, Any] = {}
        self.signature: list[Any] = []

    def plan(self, node: Node) -> dict[str, Any]:
        plan: dict[str, Any] = dict.fromkeys(node._data.keys())
        n = len(self.batch)
        for key in sorted(plan):
            value = node._data[key]
            # Joins need to know the batch size around a constant, so a finer child that has one stays whole.
            if isinstance(value, Node) and (
                value._batch == self.batch or all([is_packable(v) for _, v in walk(value)])
            ):
                blank = value._like({}, value._batch[n:], value._names[n:] if value._names else None)
                self.signature.append((key, type(value).__qualname__, id(type(value)), blank._batch, blank._names))
                plan[key] = blank, self.plan(value)
            elif is_packable(value):
                kind = value.dtype, value.device, is_watched(value)
                part = self.parts.setdefault(kind, f"buffer {len(self.parts)}")
                group = self.groups.setdefault(part, [])
                plan[key] = part, len(group)
                group.append(value)
                self.signature.append((key, part, tuple(value.shape[n:])))
            else:
                part = f"entry {len(self.whole)}"
                plan[key], self.whole[part] = (part, None), value.clone()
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


def standalone(node: N) -> N:
    """A packed node's leaves as tensors that may be changed in place one by one. They still lie in its buffers."""
    return node._copy()._map(_own_history)


def _own_history(x: Tensor) -> Tensor:
    # Views of one buffer share a version counter, so a write into one would spoil a backward pass through another.
    return x if torch.compiler.is_compiling() or transform_level() is not None or x.requires_grad else x.data
