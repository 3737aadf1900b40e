"""From the steps of a graph to statements."""

import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tdfunc import _torch
from tdfunc.backends.cpu.contractions import lower_check, lower_reduction
from tdfunc.backends.cpu.fusion import fuse, share_memory
from tdfunc.backends.cpu.indexing import lower_indexing
from tdfunc.backends.cpu.pointwise import C_TYPES, pointwise
from tdfunc.backends.cpu.statements import Access, Block, Choose, Repeat, Statement, TorchCall, Window
from tdfunc.backends.cpu.values import Values
from tdfunc.graph import operations
from tdfunc.graph.steps import Branch, Buffer, Call, Case, Graph, Loop, Step, View, all_steps


class Lowered(NamedTuple):
    """A graph as statements. Its inputs and outputs are contiguous."""

    inputs: list[Block]
    statements: list[Statement]
    outputs: list[Block]


def _block_for(tensor: Buffer | View) -> Block:
    return Block(tensor.dtype, math.prod(tensor.shape))


def lower(graph: Graph) -> Lowered:
    steps = _hoisted(graph.steps)
    values = Values(steps, graph.outputs)
    inputs, outputs = list(map(_block_for, graph.inputs)), list(map(_block_for, graph.outputs))
    for buffer, block in zip(graph.inputs, inputs, strict=True):
        values.define(buffer, block.laid_out(buffer.shape))
    return Lowered(inputs, _lower_steps(values, steps, graph.outputs, outputs, {}), outputs)


def _has_effect(step: Step) -> bool:
    return step.is_random or any(isinstance(each, Call) and not each.results for each in all_steps([step]))


def _hoisted(steps: Sequence[Step]) -> list[Step]:
    """The same steps, with those that a loop would only repeat moved in front of it."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            changing, body = {carry.buffer for carry in step.carries} | {row.buffer for row in step.rows}, []
            is_counted = getattr(step, "gate", None) is None and step.limit is None and not step.is_conditional
            always_repeats = is_counted and (step.length or 0) > 1
            for inner in _hoisted(step.body):
                if always_repeats and not _has_effect(inner) and changing.isdisjoint(v.buffer for v in inner.reads()):
                    result.append(inner)
                else:
                    changing.update(inner.results)
                    body.append(inner)
            step = dataclasses.replace(step, body=body)
        result.append(step)
    return result


def _lower_steps(
    values: Values,
    steps: Sequence[Step],
    outputs: Sequence[View],
    targets: Sequence[Block],
    carries: dict[Block, Block],
) -> list[Statement]:
    """Statements that fill `targets` with `outputs`. `carries` is as for `share_memory`."""
    for step in steps:
        if isinstance(step, Loop):
            _lower_loop(values, step)
            continue
        if isinstance(step, Branch):
            _lower_branch(values, step)
            continue
        values.origin = str(step.origin)
        if not _lower_natively(values, step):
            inputs = [values.in_memory(view.buffer) for view in step.reads()]
            blocks = [values.allocate(result).block for result in step.results]
            values.statements.append(TorchCall(step, inputs, [block for block in blocks if block is not None]))
    for view, target in zip(outputs, targets, strict=True):
        values.store(view.shape, target.laid_out(view.shape), values.read(view))
    return fuse(share_memory(values.statements, set(targets), carries), set(targets))


def _arguments_by_name(step: Call) -> dict[str, Any] | None:
    """All arguments of a step in their declared order, defaults included."""
    if inspect.isfunction(step.op):
        return dict(zip(inspect.signature(step.op).parameters, step.args, strict=True))
    if isinstance(step.op, operations.OnCopies):
        return None
    return _torch.named_arguments(step.op, step.args, step.kwargs)


def _lower_natively(values: Values, step: Call) -> bool:
    """Lower a step to native statements, if there is a way."""
    if step.op is operations.require_true:
        lower_check(values, step.args[0])
        return True
    if step.op is operations.any_member:
        return lower_reduction(values, "any", {"self": step.args[0]}, step.results[0])
    if step.is_random or len(step.results) != 1 or (given := _arguments_by_name(step)) is None:
        return False
    result, name = step.results[0], step.op.__name__.partition(".")[0]
    if getattr(step.op, "namespace", "aten") not in ("aten", "prims"):
        name = ""
    dtypes = {view.dtype for view in step.reads()} | {result.dtype}
    only_moves = len(dtypes) == 1 and name in ("copy", "clone", "cat", "overwrite")
    if not (only_moves or dtypes <= C_TYPES.keys()) or any(isinstance(value, complex) for value in given.values()):
        return False
    if (expression := pointwise(values, step.op, name, given, result)) is not None:
        values.define(result, expression)
        return True
    return lower_indexing(values, name, given, result) or lower_reduction(values, name, given, result)


def _lower_branch(outer: Values, branch: Branch) -> None:
    results = list(map(_block_for, branch.results))
    cases = [_lower_steps(Values(body, outputs, outer), body, outputs, results, {}) for body, outputs in branch.cases]
    outer.statements.append(Choose(outer.load(branch.index), cases, results))
    for result, block in zip(branch.results, results, strict=True):
        outer.define(result, block.laid_out(result.shape))


def _lower_loop(outer: Values, loop: Loop) -> None:
    if (gate := getattr(loop, "gate", None)) is not None:
        inner = dataclasses.replace(loop, gate=None)
        zeros = [Call(torch.ops.aten.zeros.default, (s.stacked.shape,), {}, [s.stacked]) for s in loop.stacks]
        skipped = Case([*zeros], [c.first for c in loop.carries] + [s.stacked.whole for s in loop.stacks])
        return _lower_branch(
            outer, Branch(gate, [skipped, Case([inner], [x.whole for x in loop.results])], loop.results)
        )
    values = Values(loop.body, loop.body_outputs(), outer, repeats=loop.length != 1)
    carries, rows, stacks = [], [], []
    for carry in loop.carries:
        current, shape = _block_for(carry.buffer), carry.buffer.shape
        outer.store(shape, current.laid_out(shape), outer.read(carry.first))
        values.define(carry.buffer, current.laid_out(shape))
        carries.append((current, _block_for(carry.buffer)))
    for row in loop.rows:
        source, block = outer.load(row.rows), _block_for(row.buffer)
        assert source.block is not None
        values.define(row.buffer, Access(block, source.strides[1:]))
        rows.append(Window(block, source.block, source.offset, source.strides[0]))
    for stack in loop.stacks:
        stacks.append(Window(_block_for(stack.value), _block_for(stack.stacked), 0, math.prod(stack.value.shape)))
    condition = Access(carries[0][0], ()) if loop.is_conditional else None
    limit = None if loop.limit is None else outer.load(loop.limit)

    targets = [following for _, following in carries] + [stack.block for stack in stacks]
    body = _lower_steps(values, loop.body, loop.body_outputs(), targets, {b: a for a, b in carries})
    outer.statements.append(Repeat(body, loop.length, loop.reverse, carries, rows, stacks, condition, limit))
    for result, block in zip(loop.results, [a for a, _ in carries] + [stack.whole for stack in stacks], strict=True):
        outer.define(result, block.laid_out(result.shape))
