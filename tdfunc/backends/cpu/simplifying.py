"""Passes from a graph to one that does less work."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from tdfunc.backends.cpu.decompositions import hashable
from tdfunc.backends.cpu.pointwise import FILLS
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


def simplified(graph: Graph) -> Graph:
    """A graph with the same outputs and effects."""
    steps = pruned(_without_reads_for_shape(graph.steps), graph.outputs)[0]
    graph = checked(graph._replace(steps=steps), "dropping reads for a shape")
    graph = checked(graph._replace(steps=_hoisted(graph.steps)), "hoisting")
    steps = pruned(_Keeper().kept(graph.steps), graph.outputs)[0]
    graph = checked(graph._replace(steps=steps), "keeping values for backward loops")
    return checked(Graph(graph.inputs, *_without_repeats(graph.steps, graph.outputs)), "dropping repeated calls")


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
