"""What a well-formed graph satisfies. The tests check it after tracing and after each pass."""

import math
import os
from collections.abc import Sequence

import torch

from tdfunc.graph.printer import describe_step
from tdfunc.graph.steps import Branch, Buffer, Graph, Loop, Step, View, contiguous_strides, is_dense

#: Whether `checked` verifies. The tests turn it on.
IS_ON = os.environ.get("TDFUNC_VERIFY") == "1"


class MalformedGraph(AssertionError):
    """A fault of tdfunc's own: tracing or a pass has made a graph that means nothing."""


def checked(graph: Graph, after: str) -> Graph:
    """`graph`, verified if that is turned on. `after` names the pass that made it."""
    if IS_ON:
        try:
            verify(graph)
        except MalformedGraph as error:
            raise MalformedGraph(f"after {after}: {error}\n{graph}") from None
    return graph


def verify(graph: Graph) -> None:
    """Raise `MalformedGraph` at the first rule that `graph` breaks."""
    _verify_body(graph.steps, graph.outputs, set(), graph.inputs)


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise MalformedGraph(rule)


def _fill(buffers: Sequence[Buffer], filled: set[Buffer]) -> None:
    for buffer in buffers:
        _require(buffer not in filled, "a buffer is filled twice")
        _require(is_dense(buffer.shape, buffer.strides), "a buffer's strides are not dense")
        filled.add(buffer)


def _verify_reads(views: Sequence[View], filled: set[Buffer]) -> None:
    for view in views:
        _require(view.buffer in filled, "a buffer is read before it is filled, or outside the body that fills it")
        last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        is_inside = view.offset >= 0 and last < math.prod(view.buffer.shape)
        _require(0 in view.shape or is_inside, "a view reaches outside its buffer")


def _verify_body(steps: Sequence[Step], outputs: Sequence[View], outer: set[Buffer], given: Sequence[Buffer]) -> None:
    filled = set(outer)
    _fill(given, filled)
    for step in steps:
        try:
            _verify_reads(step.reads(), filled)
            if isinstance(step, Loop):
                _verify_loop(step, filled)
            elif isinstance(step, Branch):
                _verify_branch(step, filled)
            _fill(step.results, filled)
        except MalformedGraph as error:
            raise MalformedGraph(f"{error}, in {describe_step(step)}") from None
    _verify_reads(outputs, filled)


def _holds(buffer: Buffer, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether `buffer` is the contiguous place for such a value."""
    return (buffer.shape, buffer.strides, buffer.dtype) == (tuple(shape), contiguous_strides(shape), dtype)


def _verify_loop(loop: Loop, filled: set[Buffer]) -> None:
    for carry in loop.carries:
        fits = [_holds(b, v.shape, v.dtype) for b in (carry.buffer, carry.final) for v in (carry.first, carry.next)]
        _require(all(fits), "a carry changes its shape or dtype")
    for buffer, rows in loop.rows:
        _require(rows.shape[0] == loop.length and _holds(buffer, rows.shape[1:], rows.dtype), "a row does not fit")
    for value, stacked in loop.stacks:
        _require(_holds(stacked, (loop.length or 0, *value.shape), value.dtype), "a stack does not fit its value")
    if loop.is_conditional:
        _require(bool(loop.carries) and _holds(loop.carries[0].buffer, (), torch.bool), "a condition is no boolean")
    _require(loop.length is not None or loop.is_conditional, "a loop has no end")
    _require(loop.limit is None or (loop.limit.shape, loop.limit.dtype) == ((), torch.int64), "a limit is no int64")
    given = [carry.buffer for carry in loop.carries] + [row.buffer for row in loop.rows]
    _verify_body(loop.body, loop.body_outputs(), filled, given)


def _verify_branch(branch: Branch, filled: set[Buffer]) -> None:
    picks = branch.index.dtype == torch.int64 or (branch.index.dtype == torch.bool and len(branch.cases) == 2)
    _require(picks and not branch.index.shape, "an index cannot pick a case")
    for body, outputs in branch.cases:
        fits = [_holds(result, x.shape, x.dtype) for result, x in zip(branch.results, outputs, strict=False)]
        _require(len(outputs) == len(branch.results) and all(fits), "a case's outputs do not fit the results")
        _verify_body(body, outputs, filled, [])
