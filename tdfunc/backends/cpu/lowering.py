"""From the steps of a graph to statements."""

import collections
import contextlib
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc import _torch
from tdfunc.backends.cpu.decompositions import torch_accepts
from tdfunc.backends.cpu.pointwise import C_TYPES, is_registered, pointwise
from tdfunc.backends.cpu.rules import RULES
from tdfunc.backends.cpu.statements import (
    Access,
    Block,
    Choose,
    Constant,
    Copy,
    Counter,
    Expression,
    Lowered,
    Repeat,
    TorchCall,
    accesses_in,
    can_fail,
    restrided,
)
from tdfunc.backends.cpu.values import Unsupported, Values, new_block
from tdfunc.graph.steps import (
    Branch,
    Call,
    Graph,
    Loop,
    Step,
    View,
    contiguous_strides,
    map_arguments,
)

aten = torch.ops.aten


def lower(graph: Graph) -> Lowered:
    """A graph as statements, each of which fills new memory."""
    values = Values(graph.steps, graph.outputs)
    inputs, outputs = list(map(new_block, graph.inputs)), list(map(new_block, graph.outputs))
    for buffer, block in zip(graph.inputs, inputs, strict=True):
        values.define(buffer, Access(block, buffer.strides))
    for step in graph.steps:
        _lower_step(values, step)
    _store_all(values, graph.outputs, outputs)
    return Lowered(inputs, values.statements, outputs)


def _store_all(values: Values, views: Sequence[View], blocks: Sequence[Block]) -> None:
    for view, block in zip(views, blocks, strict=True):
        values.store(view.shape, block.laid_out(view.shape), values.read(view))


def _lower_step(values: Values, step: Step) -> None:
    values.begin(step)
    if isinstance(step, Loop):
        _lower_loop(values, step)
    elif isinstance(step, Branch):
        _lower_branch(values, step)
    else:
        try:
            _lower_natively(values, step)
        except Unsupported:
            loads = [values.in_memory(view.buffer) for view in step.reads()]
            values.statements.append(TorchCall(step, list(map(values.allocate, step.results)), loads))


def _name_and_arguments(step: Call) -> tuple[str, dict[str, Any]]:
    """The name by which a step's rule is found, and all its arguments in their declared order, defaults included."""
    if inspect.isfunction(step.op):  # one of `graph.operations`
        return step.op.__name__, dict(inspect.signature(step.op).bind(*step.args, **step.kwargs).arguments)
    namespace = getattr(step.op, "namespace", None)
    if step.is_random or not (namespace in ("aten", "prims") or (namespace and is_registered(step.op))):
        raise Unsupported
    return step.op.__name__.partition(".")[0], _torch.named_arguments(step.op, step.args, step.kwargs)


def _lower_natively(values: Values, step: Call) -> None:
    name, given = _name_and_arguments(step)
    dtypes = {view.dtype for view in step.reads()} | {result.dtype for result in step.results}
    only_moves = len(dtypes) == 1 and name in ("copy", "clone", "cat", "overwrite")
    if not (only_moves or dtypes <= C_TYPES.keys()) or any(isinstance(value, complex) for value in given.values()):
        raise Unsupported
    is_torchs = getattr(step.op, "namespace", None) == "aten"
    if len(step.results) == 1 and (value := pointwise(values, step.op, name, given, step.results[0])) is not None:
        if is_torchs and not torch_accepts(step.op, step.args, step.kwargs, is_elementwise=True):
            raise Unsupported
        values.define(step.results[0], _folded(values, step, value) if is_torchs else value)
    elif name in RULES and (not is_torchs or torch_accepts(step.op, step.args, step.kwargs)):
        by_position = dict(zip(step.positions, step.results, strict=False))
        RULES[name](values, name, given, [by_position.get(i) for i in range(max(by_position, default=-1) + 1)])
    else:
        raise Unsupported


def _folded(values: Values, step: Call, value: Expression) -> Expression:
    """The value of an elementwise step, as a constant if all its arguments are."""
    if isinstance(value, Constant) or accesses_in(value) or can_fail(value):
        return value
    if not all(isinstance(values.read(view), Constant) for view in step.reads()):
        return value

    def one_element(view: View) -> torch.Tensor:
        return torch.full([1] * len(view.shape), values.read(view).value, dtype=view.dtype, device="cpu")  # type: ignore[union-attr]

    with _torch.outside_modes(), _torch.plain_kernels(), contextlib.suppress(RuntimeError):
        args, kwargs = map_arguments(one_element, View, (step.args, step.kwargs))
        return Constant(step.op(*args, **kwargs).to(value.dtype).item(), value.dtype)
    return value


def _lower_branch(outer: Values, branch: Branch) -> None:
    results, bodies = list(map(new_block, branch.results)), []
    for case in branch.cases:
        inside = {result for step in case.body for result in step.results}
        for view in case.outputs:
            if view.buffer not in inside:
                outer.release(view)
    for steps, outputs in branch.cases:
        values = Values(steps, outputs, outer)
        for step in steps:
            _lower_step(values, step)
        _store_together(values, outputs, results)
        bodies.append(values.statements)
    outer.statements.append(Choose(outer.load(branch.index), bodies))
    for result, block in zip(branch.results, results, strict=True):
        outer.define(result, block.laid_out(result.shape))


def _store_together(values: Values, views: Sequence[View], blocks: Sequence[Block]) -> None:
    """Compute all the views before any block is written, since their values may depend on what those hold."""
    drafts = list(map(new_block, views))
    _store_all(values, views, drafts)
    values.statements += [Copy(draft, block) for draft, block in zip(drafts, blocks, strict=True) if block.size]


def _lower_loop(outer: Values, loop: Loop) -> None:
    values, counter = Values(loop.body, loop.body_outputs(), outer, repeats=loop.length != 1), Counter(loop.length or 0)
    carries = [new_block(carry.buffer) for carry in loop.carries]
    stacks = [new_block(stack.stacked) for stack in loop.stacks]
    for carry, block in zip(loop.carries, carries, strict=True):
        values.define(carry.buffer, block.laid_out(carry.buffer.shape))
    for row in loop.rows:
        rows = outer.load(row.rows)
        values.define(
            row.buffer,
            restrided(rows, rows.strides[1:])._replace(counters=(*rows.counters, (counter, rows.strides[0]))),
        )

    # A value is stacked as soon as it is there, so that its memory is free to be updated in place.
    filled_by = {result: step for step in loop.body for result in step.results}
    stacked_after = collections.defaultdict(list)
    for (value, _), block in zip(loop.stacks, stacks, strict=True):
        target = Access(block, contiguous_strides(value.shape), counters=((counter, math.prod(value.shape)),))
        stacked_after[filled_by.get(value.buffer)].append((value, target))
    for step in [None, *loop.body]:
        if step is not None:
            _lower_step(values, step)
        for value, target in stacked_after[step]:
            values.store(value.shape, target, values.read(value), updates=True)
    _store_together(values, [carry.next for carry in loop.carries], carries)

    limit = None if loop.limit is None else outer.load(loop.limit)
    for carry in loop.carries:
        outer.release(carry.first)
    _store_all(outer, [carry.first for carry in loop.carries], carries)
    condition = Access(carries[0], ()) if loop.is_conditional else None
    outer.statements.append(Repeat(values.statements, counter, loop.length, loop.reverse, stacks, condition, limit))
    for result, block in zip(loop.results, carries + stacks, strict=True):
        outer.define(result, block.laid_out(result.shape))
