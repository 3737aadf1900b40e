"""From the steps of a graph to statements."""

import collections
import contextlib
import dataclasses
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc import _torch
from tdfunc.backends.cpu.decompositions import hashable, torch_accepts
from tdfunc.backends.cpu.pointwise import C_TYPES, FILLS, is_registered, pointwise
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
from tdfunc.graph import operations
from tdfunc.graph.printer import operation_name
from tdfunc.graph.steps import (
    Branch,
    Buffer,
    Call,
    Carry,
    Case,
    Graph,
    Loop,
    Row,
    Stack,
    Step,
    View,
    all_steps,
    contiguous_strides,
    map_arguments,
    pruned,
)
from tdfunc.graph.verifier import checked

aten = torch.ops.aten
#: A larger result is computed again rather than kept, which is what a checkpoint asks for.
_LARGEST_REUSED = 1 << 14
#: How much memory a program may spend so that its backward loops need not compute again, and what they do anyway.
_MOST_KEPT_BYTES = 32 << 20
_CHEAP = {*"add sub rsub mul neg abs relu where clamp clamp_min clamp_max eq ne lt le gt ge bitwise_and".split()}
_CHEAP |= {*"copy clone _to_copy cat overwrite full arange scalar_tensor pow div masked_fill".split()}


def lower(graph: Graph) -> Lowered:
    """A graph as statements, each of which fills new memory."""
    steps = pruned(_without_reads_for_shape(graph.steps), graph.outputs)[0]
    graph = checked(graph._replace(steps=steps), "dropping reads for a shape")
    graph = checked(graph._replace(steps=_hoisted(graph.steps)), "hoisting")
    steps = pruned(_Keeper().kept(graph.steps), graph.outputs)[0]
    graph = checked(graph._replace(steps=steps), "keeping values for backward loops")
    graph = checked(Graph(graph.inputs, *_without_repeats(graph.steps, graph.outputs)), "dropping repeated calls")
    values = Values(graph.steps, graph.outputs)
    inputs, outputs = list(map(new_block, graph.inputs)), list(map(new_block, graph.outputs))
    for buffer, block in zip(graph.inputs, inputs, strict=True):
        values.define(buffer, Access(block, buffer.strides))
    for step in graph.steps:
        _lower_step(values, step)
    _store_all(values, graph.outputs, outputs)
    return Lowered(inputs, values.statements, outputs)


def _renamed(value: Any, names: dict[Buffer, Buffer]) -> Any:
    """A step, or a part of one, with other buffers."""
    match value:
        case View(buffer, shape, strides, offset):
            return View(names[buffer], shape, strides, offset) if buffer in names else value
        case Buffer():
            return names.get(value, value)
        case Call():
            args, kwargs = map_arguments(lambda view: _renamed(view, names), View, (value.args, value.kwargs))
            return dataclasses.replace(value, args=args, kwargs=kwargs, results=_renamed(value.results, names))
        case Loop() | Branch():
            return type(value)(**{field: _renamed(part, names) for field, part in vars(value).items()})
        case Carry() | Row() | Stack() | Case():
            return type(value)(*[_renamed(part, names) for part in value])
        case list():
            return [_renamed(part, names) for part in value]
    return value


def _without_reads_for_shape(steps: Sequence[Step]) -> list[Step]:
    """The same steps, with `ones_like` and its kin reading nothing. A gradient then does not compute its loss."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            step = dataclasses.replace(step, cases=[Case(_without_reads_for_shape(a), b) for a, b in step.cases])
        elif isinstance(step, Loop):
            step = dataclasses.replace(step, body=_without_reads_for_shape(step.body))
        elif getattr(step.op, "namespace", "") == "aten" and (value := FILLS.get(operation_name(step.op))) is not None:
            options = {"dtype": step.results[0].dtype, "device": step.results[0].device}
            step = dataclasses.replace(step, op=aten.full.default, args=(step.results[0].shape, value), kwargs=options)
        result.append(step)
    return result


def _has_effect(step: Step) -> bool:
    return step.is_random or any(isinstance(each, Call) and not each.results for each in all_steps([step]))


def _hoisted(steps: Sequence[Step]) -> list[Step]:
    """The same steps, with those that a loop would only repeat moved in front of it."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            step = dataclasses.replace(step, cases=[Case(_hoisted(body), outputs) for body, outputs in step.cases])
        elif isinstance(step, Loop):
            always_repeats = (step.length or 0) > 1 and step.limit is None and not step.is_conditional
            changing = {carry.buffer for carry in step.carries} | {row.buffer for row in step.rows}
            moved, body = [], []
            for inner in _hoisted(step.body):
                if always_repeats and not _has_effect(inner) and changing.isdisjoint(v.buffer for v in inner.reads()):
                    moved.append(inner)
                else:
                    changing.update(inner.results)
                    body.append(inner)
            step = dataclasses.replace(step, body=body)
            if moved:  # they get new buffers, since a backward loop may hold the same steps
                names = {buffer: dataclasses.replace(buffer) for inner in moved for buffer in inner.results}
                *moved, step = _renamed([*moved, step], names)
                result += moved
        result.append(step)
    return result


def _is_cheap(step: Step) -> bool:
    """Whether making a step's results again takes no longer than storing and loading them."""
    return isinstance(step, Call) and operation_name(step.op) in _CHEAP


class _Keeper:
    """A backward loop repeats the steps of its forward loop. While memory lasts, this stacks their results instead."""

    def __init__(self) -> None:
        self._bytes_left = _MOST_KEPT_BYTES

    def kept(self, steps: Sequence[Step]) -> list[Step]:
        result: list[Step] = []
        stacked_by: dict[Row, Loop] = {}  # by the row that gives each stacked buffer its value back
        for step in steps:
            if isinstance(step, Branch):
                step = dataclasses.replace(step, cases=[Case(self.kept(body), outputs) for body, outputs in step.cases])
            elif isinstance(step, Loop):
                step = dataclasses.replace(step, rows=list(step.rows), stacks=list(step.stacks))
                if step.length and step.limit is None and not step.is_conditional:
                    for earlier in dict.fromkeys(map(stacked_by.get, step.rows)):
                        if earlier is not None and earlier.length == step.length:
                            self._share(earlier, step)
                    stacked_by |= {Row(value.buffer, stacked.whole): step for value, stacked in step.stacks}
                step.body = self.kept(step.body)
            result.append(step)
        return result

    def _share(self, forward: Loop, backward: Loop) -> None:
        """Steps are repeated with the very same buffers, which then hold the same values for each row."""
        made = {buffer for step in forward.body if isinstance(step, Call) for buffer in step.results}
        needed, wanted, body = {view.buffer for view in backward.body_outputs()}, [], []
        for step in reversed(backward.body):
            if not step.results or not made.issuperset(step.results):
                needed.update(view.buffer for view in step.reads())
            elif not _is_cheap(step):
                wanted += [buffer for buffer in step.results if buffer in needed]
                continue
            elif not needed.isdisjoint(step.results):
                needed.update(view.buffer for view in step.reads())
            else:
                continue
            body.append(step)
        length = forward.length or 0
        size = length * sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in wanted)
        if size <= self._bytes_left:
            self._bytes_left, backward.body = self._bytes_left - size, body[::-1]
            for buffer in wanted:
                row = buffer.whole.new_buffer()
                forward.stacks.append(stack := Stack(buffer.whole, buffer.whole.new_buffer(length)))
                backward.rows.append(Row(row, stack.stacked.whole))
                backward.body.insert(0, Call(operations.copy, (row.whole,), {}, [buffer], origin=backward.origin))


def _without_repeats(steps: Sequence[Step], outputs: list[View]) -> tuple[list[Step], list[View]]:
    """The same steps and outputs, without the small calls that an earlier step of the same list has made already."""
    kept: list[Step] = []
    earlier: dict[object, Call] = {}
    names: dict[Buffer, Buffer] = {}
    for step in steps:
        if names and any(view.buffer in names for view in step.reads()):
            step = _renamed(step, names)
        if isinstance(step, Branch):
            step = dataclasses.replace(step, cases=[Case(*_without_repeats(*case)) for case in step.cases])
        elif isinstance(step, Loop):
            body, ends = _without_repeats(step.body, step.body_outputs())
            carries = [carry._replace(next=end) for carry, end in zip(step.carries, ends, strict=False)]
            stacks = [stack._replace(value=end) for stack, end in zip(step.stacks, ends[len(carries) :], strict=True)]
            step = dataclasses.replace(step, body=body, carries=carries, stacks=stacks)
        elif getattr(step.op, "namespace", "") in ("aten", "tdfunc") and not _has_effect(step):
            if all(math.prod(result.shape) <= _LARGEST_REUSED for result in step.results):
                layouts = tuple([tuple(vars(result).values()) for result in step.results])
                key = step.op, hashable((step.args, step.kwargs)), layouts, tuple(step.positions)
                if (first := earlier.setdefault(key, step)) is not step:
                    names.update(zip(step.results, first.results, strict=True))
                    continue
        kept.append(step)
    return kept, _renamed(outputs, names)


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
