"""Straight pieces of a program: kernels that the host launches without looking at any value.

A piece reads tensors from the program's memory, and writes into others in place, so no address ever changes. In
between, a buffer is an ordinary tensor of any strides, which leaves inductor free to fuse.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.errors import warn
from tdfunc.graph import operations
from tdfunc.graph.steps import Buffer, View

Values: TypeAlias = dict[Buffer, Tensor]


class Action(NamedTuple):
    """`run` takes the values of `reads` from a dict, and puts those of `writes` into it."""

    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    run: Callable[[Values], None]
    #: Those of `reads` that it changes in place.
    changes: Sequence[Buffer] = ()


def _memory_order(buffer: Buffer) -> list[int]:
    return sorted(range(len(buffer.shape)), key=lambda dim: -buffer.strides[dim])


def _as_slices(x: Tensor, view: View) -> Tensor | None:
    """A view of a tensor whose dims are in memory order, by reshaping and slicing, if those can say it."""
    moving = [dim for dim, size in enumerate(view.shape) if size > 1 and view.strides[dim]]
    moving.sort(key=lambda dim: -view.strides[dim])
    shape, index, span, rest = [], list[slice | int](), x.numel(), view.offset
    for dim in moving:
        size, stride = view.shape[dim], view.strides[dim]
        start, rest = divmod(rest, stride)
        if span % stride or start + size > span // stride:
            return None
        shape.append(span // stride)
        index.append(slice(start, start + size))
        span = stride
    sliced = x.reshape([*shape, span])[(*index, rest)] if span > 1 else x.reshape(shape)[tuple(index)]
    sliced = sliced.permute([moving.index(dim) for dim in sorted(moving)])
    return sliced[tuple([slice(None) if dim in moving else None for dim in range(len(view.shape))])]


def _positions(view: View, device: torch.device) -> Tensor:
    """Where each element of a view lies in its buffer."""
    positions = torch.full(view.shape, view.offset, device=device)
    for dim, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        positions = (
            positions + torch.arange(size, device=device).view(size, *[1] * (len(view.shape) - 1 - dim)) * stride
        )
    return positions


def read(values: Values, view: View) -> Tensor:
    """The elements of a view. `as_strided` would be shorter, but inductor cannot fuse across it."""
    x = values[view.buffer]
    if view == view.buffer.whole:
        return x
    if 0 in view.shape:
        return x.new_empty(view.shape)
    x = x.permute(_memory_order(view.buffer))
    sliced = _as_slices(x, view)
    return x.reshape(-1)[_positions(view, x.device)] if sliced is None else sliced.expand(view.shape)


def call_own_operation(op: Any, args: Sequence[Any], buffers: Sequence[Buffer]) -> Tensor:
    """`overwrite` or `reinterpret`, which go by the layout of the first of `buffers`, for a tensor of any strides."""
    order = _memory_order(buffers[0])
    whole = args[0].permute(order)
    if op is operations.reinterpret:
        return args[0].view(args[1]) if whole.itemsize == args[1].itemsize else whole.reshape(-1).view(args[1])
    whole, place = whole.clone(memory_format=torch.contiguous_format), View(buffers[0], *args[2:])
    value = args[1].to(whole.dtype).expand(place.shape)
    if (sliced := _as_slices(whole, place)) is not None and sliced.shape == place.shape:
        sliced.copy_(value)
    else:
        whole.view(-1).index_put_((_positions(place, whole.device),), value)
    return whole.permute([order.index(dim) for dim in range(len(order))])


@dataclasses.dataclass(eq=False)
class Piece:
    """Some actions in a row."""

    actions: list[Action]
    #: Whether inductor compiles it. Random draws are left to torch's kernels, so that they are those of an eager run.
    is_fused: bool
    #: What it reads before it has written it, and what it must leave in memory.
    inputs: list[Buffer] = dataclasses.field(init=False)
    outputs: list[Buffer] = dataclasses.field(default_factory=list)
    _launch: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        written, inputs = set[Buffer](), dict[Buffer, None]()
        for action in self.actions:
            inputs |= {buffer: None for buffer in action.reads if buffer not in written}
            written.update(action.writes)
        self.inputs = list(inputs)

    @functools.cached_property
    def arguments(self) -> list[Buffer]:
        return list(dict.fromkeys(self.inputs + self.outputs))

    @property
    def changes(self) -> list[Buffer]:
        return self.outputs + [buffer for action in self.actions for buffer in action.changes]

    def _compute(self, *tensors: Tensor) -> tuple[()]:
        memory = dict(zip(self.arguments, tensors, strict=True))
        values = memory.copy()
        for action in self.actions:
            action.run(values)
        changed = [buffer for buffer in self.outputs if values[buffer] is not memory[buffer]]
        # One new value may be a view of the memory that another replaces, as when two carries change places.
        is_shared = [any([_torch.is_alias(values[new], memory[old]) for old in changed]) for new in changed]
        results = [
            values[new].clone() if shared else values[new] for new, shared in zip(changed, is_shared, strict=True)
        ]
        for buffer, x in zip(changed, results, strict=True):
            memory[buffer].copy_(x)
        return ()

    def launch(self, memory: Values, compiles: bool) -> None:
        tensors = [memory[buffer] for buffer in self.arguments]
        if self._launch is None:
            has_work = any([math.prod(buffer.shape) for buffer in self.changes])
            self._launch = (
                _compiled(self._compute, tensors) if compiles and self.is_fused and has_work else self._compute
            )
        self._launch(*tensors)


class _Kernels:
    """What inductor made of a piece. Equal pieces share one."""

    def __init__(self, run: Callable[..., object]) -> None:
        self.run = run

    def __call__(self, *tensors: Tensor) -> None:
        self.run(*tensors)


_kernels_by_code = weakref.WeakValueDictionary[object, _Kernels]()


def _compiled(compute: Callable[..., object], tensors: list[Tensor]) -> Callable[..., object]:
    try:
        with _torch.outside_modes(), torch.no_grad():
            module = _torch.as_fx_graph(compute, tensors)
            key = module.code, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
            if (kernels := _kernels_by_code.get(key)) is None:
                kernels = _kernels_by_code[key] = _Kernels(_torch.compile_with_inductor(module, tensors))
        return kernels
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        warn(f"tdfunc.jit: inductor cannot compile a part of this function, so that is not fused ({reason}).")
        return compute
