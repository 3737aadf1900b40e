"""The packed form of a node: one buffer for each dtype and device, read through views."""

import contextlib
import contextvars
import math
import operator
import threading
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import Any

import torch
from torch import Tensor

from tdfunc._torch import transform_level
from tdfunc.core.node import Buffered, N, Node
from tdfunc.core.traverse import walk
from tdfunc.leaves.plain import may_be_differentiated
from tdfunc.typing import Names, Shape

_trace: contextvars.ContextVar[object] = contextvars.ContextVar("trace", default=None)


@contextlib.contextmanager
def own_views() -> Iterator[None]:
    """For one pass of a tracer: the views of packed trees that are made inside are reused there, and nowhere else."""
    token = _trace.set(object())
    try:
        yield
    finally:
        _trace.reset(token)


_requires_grad = operator.attrgetter("requires_grad")


def _joined(leaves: Sequence[Tensor], batch: Shape) -> Tensor:
    """One buffer of these leaves."""
    return torch.cat([x.reshape((*batch, math.prod(x.shape[len(batch) :]))) for x in leaves], len(batch))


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


class Packed(Buffered):
    """Stands in for the dict of a frozen node. `parts` has the tree's batch dims, so any batch operation applies."""

    def __init__(self, layout: Layout, parts: dict[str, Any], batch: Shape, names: Names | None, device: Any) -> None:
        self.layout, self._parts = layout, parts
        self.batch, self.names, self.device = batch, names, device
        self._cache: tuple[object, dict[str, Any]] | None = None
        #: The views that users have been given of each buffer that needs no gradient.
        self._lent: dict[str, list[Tensor]] = {}

    @property
    def parts(self) -> dict[str, Any]:
        """A buffer is joined anew from its views once one of them needs a gradient, as after `requires_grad_()`."""
        parts = self._parts
        if not torch.compiler.is_compiling():
            for part, views in self._lent.items():
                if any(map(_requires_grad, views)):
                    parts = parts | {part: _joined(views, self.batch)}
        return parts

    def with_parts(
        self, parts: dict[str, Any], batch: Shape, names: Names | None, device: torch.device | None
    ) -> "Packed":
        return Packed(self.layout, parts, batch, names, device)

    def views(self) -> dict[str, Any]:
        """The node's entries."""
        if torch.compiler.is_compiling():
            return self._entries(self.layout.plan, self._slices())
        # Views belong to the transform and the trace in which they were made.
        cache, level, trace = self._cache, transform_level(), _trace.get()
        owner = None if level is None and trace is None else (threading.get_ident(), level, trace)
        if cache is not None and cache[0] == owner:
            return cache[1]
        with torch.inference_mode(False), torch.enable_grad():  # they must track gradients, whoever reads them first
            slices = self._slices()
        entries = self._entries(self.layout.plan, slices)
        is_real = all([type(torch.func.debug_unwrap(views[0])) is Tensor for views in slices.values()])
        if is_real or trace is not None:  # the fake tensors of an unknown tracer must not outlive it
            self._cache = owner, entries
            if owner is None:
                self._lent = self._lent | {part: xs for part, xs in slices.items() if not xs[0].requires_grad}
        return entries

    def _slices(self) -> dict[str, list[Tensor]]:
        slices = {}
        parts = self.parts
        for part, shapes in self.layout.shapes.items():
            pieces = parts[part].split_with_sizes(self.layout.sizes[part], -1)
            slices[part] = [x if len(s) == 1 else x.view(self.batch + s) for x, s in zip(pieces, shapes, strict=True)]
        return slices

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
            elif source in self._parts:
                data[key] = self._parts[source]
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
        for key in node._sorted_keys():
            value = node._data[key]
            # Joins need to know the batch size around a constant, so a finer child that has one stays whole.
            if isinstance(value, Node) and (
                value._batch == self.batch or all([is_packable(v) for _, v in walk(value)])
            ):
                blank = value._like({}, value._batch[n:], value._names[n:] if value._names else None)
                self.signature.append((key, type(value).__qualname__, id(type(value)), blank._batch, blank._names))
                plan[key] = blank, self.plan(value)
            elif is_packable(value):
                kind = value.dtype, value.device, may_be_differentiated(value)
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


def is_packed(node: Node) -> bool:
    """Whether a node's tensors lie in shared buffers."""
    return type(node._data) is Packed


def packed_as(model: Node, node: N) -> N:
    """`node`, packed if `model` is."""
    return pack_node(node) if is_packed(model) and not is_packed(node) else node


def parts_of(node: Node) -> Mapping[str, Any]:
    """What to work on, to cover a node with the fewest kernels: its buffers if it is packed, or else its entries."""
    return node._data.parts if is_packed(node) else node._data


def with_parts(node: N, parts: dict[str, Any]) -> N:
    """The inverse of `parts_of`: a node like this one, made of new parts that have the same keys and shapes."""
    return (node._repacked if is_packed(node) else node._like)(parts, node._batch, node._names)


def pack_node(node: N) -> N:
    """The packed form of a frozen node."""
    batch, n, packer = node._batch, len(node._batch), _Packer(node._batch)
    plan = packer.plan(node)
    shapes = {part: [tuple(x.shape[n:]) for x in group] for part, group in packer.groups.items()}
    parts = {part: _joined(group, batch) for part, group in packer.groups.items()}
    layout = Layout(plan, shapes, repr(packer.signature))
    return node._like(Packed(layout, parts | packer.whole, batch, node._names, node._device), batch, node._names)


def unpack_for_writing(node: N) -> N:
    """A packed node's leaves as tensors that may be changed in place one by one. They still lie in its buffers."""
    return node._copy()._map(_with_own_version)


def _with_own_version(x: Tensor) -> Tensor:
    # Views of one buffer share a version counter, so a write into one would spoil a backward pass through another.
    return x if torch.compiler.is_compiling() or transform_level() is not None or x.requires_grad else x.data


def packed_alike(nodes: Sequence[Node]) -> bool:
    """Whether all `nodes` are packed in one layout, so that their buffers pair up."""
    first = nodes[0]._data
    if type(first) is not Packed:
        return False
    for node in nodes:
        if type(node._data) is not Packed or node._data.layout.signature != first.layout.signature:
            return False
    return True


# Describing a packed layout in words that other processes can compare.


def packing_text(node: Node) -> str | None:
    """A text that is equal, even across processes, for packed nodes whose buffers pair up one by one.

    It is `None` unless all leaves lie in buffers. `Layout.signature` differs between processes, since it has the
    addresses of classes.
    """
    if not is_packed(node) or node._data.parts.keys() != node._data.layout.shapes.keys():
        return None
    layout = node._data.layout
    buffers = {part: f"{x.dtype} on {x.device.type} ({i})" for i, (part, x) in enumerate(node._data.parts.items())}

    def describe(branch: Node, plan: dict[str, Any]) -> list[Any]:
        return [type(branch).__qualname__, branch._batch, branch._names] + [
            (key, buffers[at], layout.shapes[at][slot]) if isinstance(at, str) else (key, describe(at, slot))
            for key, (at, slot) in plan.items()
        ]

    return repr(describe(node, layout.plan))


# A node apart from its entries, for caches that must recognize it and make it again.


def rebuilder_of(node: Node) -> Callable[[dict[str, Any]], Node]:
    """`with_parts` for this node, as a function that is quick to call and keeps none of its parts."""
    blank, batch, names = with_parts(node, {}), node._batch, node._names
    build = blank._repacked if is_packed(node) else blank._like
    return lambda parts: build(parts, batch, names)


def signature_and_parts(node: Node) -> tuple[object, Mapping[str, Any]]:
    """A value that is equal for nodes that `with_parts` rebuilds alike, and the node's `parts_of`."""
    data, layout = node._data, None
    if type(data) is Packed:
        layout = data.layout.signature, *data.layout.plan
        data = data.parts
    return (type(node), node._frozen, node._batch, node._names, node._device, layout, *data), data
