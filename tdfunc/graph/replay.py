"""Running a graph with torch's own kernels, one step at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph import operations
from tdfunc.graph.steps import Branch, Buffer, Call, Graph, Loop, Step, View, map_arguments, returned_values

Memory: TypeAlias = dict[Buffer, Tensor]


def view_of(tensor: Tensor, view: View) -> Tensor:
    """The elements of a buffer's `tensor` that `view` stands for."""
    if view.offset == 0 and view.shape == view.buffer.shape and view.strides == view.buffer.strides:
        return tensor
    return tensor.as_strided(view.shape, view.strides, tensor.storage_offset() + view.offset)


def allocate(buffer: Buffer) -> Tensor:
    """An empty tensor that is laid out as `buffer`."""
    return torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device=buffer.device)


def _fitted(tensor: Tensor, buffer: Buffer) -> Tensor:
    """`tensor` with just the layout of `buffer`, on which the views of that buffer rely."""
    fits = tensor.shape == buffer.shape and tensor.stride() == buffer.strides and tensor.dtype == buffer.dtype
    if fits and tensor.device == buffer.device and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return allocate(buffer).copy_(tensor)


def call(step: Call, read: Callable[[View], Tensor]) -> list[Tensor]:
    """A tensor for each result of a step. An error gains the user's line."""
    args, kwargs = map_arguments(read, View, (step.args, step.kwargs))
    try:
        returned = returned_values(step.op(*args, **kwargs))
        return [_as_result(step, returned[i], buffer) for i, buffer in zip(step.positions, step.results, strict=False)]
    except Exception as error:
        error.add_note(f"Inside tdfunc.jit, at {step.origin}")
        raise


def _as_result(step: Call, tensor: Tensor | None, buffer: Buffer) -> Tensor:
    if tensor is None:
        return allocate(buffer).zero_()
    if tensor.shape != buffer.shape and step.op is not operations.copy:
        raise RuntimeError(
            f"{step.op} gave the shape {list(tensor.shape)}, but torch had foretold {list(buffer.shape)} when the "
            "function was traced. Run this operation outside jit."
        )
    return tensor


class Replay:
    """Some steps, ready to run. Each buffer is dropped after its last use, unless one of `outputs` shows it."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[View]) -> None:
        self.steps, self.outputs = steps, outputs
        self.bodies = {step: Replay(step.body, step.body_outputs()) for step in steps if isinstance(step, Loop)}
        self.cases = {step: [Replay(*case) for case in step.cases] for step in steps if isinstance(step, Branch)}
        last_use = {buffer: step for step in steps for buffer in [*step.results, *[v.buffer for v in step.reads()]]}
        for view in outputs:
            last_use.pop(view.buffer, None)
        self.dropped: dict[Step, list[Buffer]] = {step: [] for step in steps}
        for buffer, step in last_use.items():
            self.dropped[step].append(buffer)

    def __call__(self, memory: Memory) -> list[Tensor]:
        """The outputs, from the buffers in `memory`, which is used up."""

        def read(view: View) -> Tensor:
            return view_of(memory[view.buffer], view)

        for step in self.steps:
            if isinstance(step, Loop):
                results = self._loop(step, memory)
            elif isinstance(step, Branch):
                results = self.cases[step][int(read(step.index))](memory.copy())
            else:
                results = call(step, read)
            for buffer, tensor in zip(step.results, results, strict=False):
                memory[buffer] = _fitted(tensor, buffer)
            for buffer in self.dropped[step]:
                memory.pop(buffer, None)
        return [read(view) for view in self.outputs]

    def _loop(self, loop: Loop, memory: Memory) -> list[Tensor]:
        carried = [view_of(memory[carry.first.buffer], carry.first) for carry in loop.carries]
        rows = [view_of(memory[row.rows.buffer], row.rows) for row in loop.rows]
        stacks = [allocate(stack.stacked) for stack in loop.stacks]
        length = loop.length if loop.limit is None else int(view_of(memory[loop.limit.buffer], loop.limit))
        for i in itertools.count() if length is None else range(length)[:: -1 if loop.reverse else 1]:
            if loop.is_conditional and not carried[0]:
                break
            own = {carry.buffer: _fitted(x, carry.buffer) for carry, x in zip(loop.carries, carried, strict=True)}
            own |= {row.buffer: _fitted(x[i], row.buffer) for row, x in zip(loop.rows, rows, strict=True)}
            outputs = self.bodies[loop](memory | own)
            carried = outputs[: len(carried)]
            for stack, value in zip(stacks, outputs[len(carried) :], strict=True):
                stack[i] = value
        return carried + stacks


class ReplayedProgram:
    """A graph as a function that needs no compiler, and runs on any device."""

    def __init__(self, graph: Graph) -> None:
        self.inputs, self.replay = graph.inputs, Replay(graph.steps, graph.outputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with _torch.plain_kernels():
            memory = {buffer: _fitted(x.detach(), buffer) for buffer, x in zip(self.inputs, inputs, strict=True)}
            return separate(self.replay(memory), inputs)


def separate(outputs: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Outputs that share memory neither with an input nor with each other, and are no views to autograd."""
    taken = {id(x.untyped_storage()) for x in inputs}
    results = []
    for x in outputs:
        storage = x.untyped_storage()
        results.append(x.clone() if id(storage) in taken or storage.nbytes() != x.nbytes else x.detach())
        taken.add(id(storage))
    return results
