"""Tracing the body of a loop, or the cases of a branch, once, under whichever transforms are running.

A body runs in place, on placeholders that are wrapped as its inputs are. So `vmap` and forward mode need no rule for
control flow: they transform the body as they do any code, and the tracer below them records the result.

For a gradient, the body's autograd graph is kept. The backward pass is another loop or branch, whose body repeats the
recorded steps and then runs that graph backward. No Python code of the user's runs again, so nothing that has changed
since can matter, and the backward pass can be differentiated in the same way.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph import operations
from tdfunc.graph.steps import Branch, Buffer, Call, Carry, Case, Loop, Row, Stack, Step, View, without_draws
from tdfunc.tracing import context
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.tracer import Tracer
from tdfunc.tracing.wrappers import Kind, Transforms, at_level, kind_of, leaves_behind

aten = torch.ops.aten

#: Takes the carries and a row of each `xs`, and gives the next carries and the values to stack.
Body: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
#: What `Transforms.unwrap` gives: for each level of reverse mode, the parts of some tensors.
_ByLevel: TypeAlias = dict[int, list[Tensor]]
_Gradients: TypeAlias = Sequence[Tensor | None]


class _Bound(NamedTuple):
    """A placeholder of a body, and the tensor outside that it stands for."""

    placeholder: Tensor
    operand: Tensor


class _Inputs(NamedTuple):
    """Some `_Bound`, taken apart."""

    placeholders: _ByLevel
    operands: _ByLevel

    @staticmethod
    def of(transforms: Transforms, bounds: Sequence[_Bound], dim: int = 0) -> "_Inputs":
        """`dim` is 1 for operands that have a row for each step."""
        placeholders = [bound.placeholder for bound in bounds]
        kinds = list(map(kind_of, placeholders))
        operands = transforms.unwrap([bound.operand for bound in bounds], kinds, dim)
        return _Inputs(transforms.unwrap(placeholders, kinds), operands)

    def buffers_and_views(self, tracer: Tracer) -> list[tuple[Buffer, View]]:
        pairs = zip(self.placeholders[0], self.operands[0], strict=True)
        return [(tracer.plain_view(own).buffer, tracer.plain_view(operand)) for own, operand in pairs]


def _shared_with(scope: Scope) -> list[_Bound]:
    """What a body has closed over. This appends the steps that fill those placeholders."""
    tracer = scope.tracer
    shared = [_Bound(own, tracer.scope.capture(x)) for x, own in scope.captures.values()]
    for buffer, view in _Inputs.of(scope.transforms, shared).buffers_and_views(tracer):
        tracer.add(operations.copy, (view,), buffer)
    return shared


def _attached(
    level: int,
    operands: list[Tensor],
    results: list[Tensor],
    is_tracked: list[bool],
    backward: _torch.Backward,
    saved_results: int = 0,
) -> list[Tensor]:
    """`results` with a backward pass at one level. That is given the operands, and then this many last results."""
    if not (torch.is_grad_enabled() and any(is_tracked)):
        return results

    def without_function_modes(saved: Sequence[Tensor], needed: Sequence[bool], gradients: _Gradients) -> _Gradients:
        with _torch.without_function_modes():
            return backward(saved, needed, gradients)

    with _torch.only_up_to(level):
        copies = [x.clone() for x in operands]  # the operands may be written into before the backward pass
        saved = copies + results[len(results) - saved_results :]
        return _torch.attach_backward(copies, results, is_tracked, saved, without_function_modes)


def _pulled_back(outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of a body's placeholders, from those of its outputs."""
    live = [(x, gradient) for x, gradient in zip(outputs, gradients, strict=True) if x.requires_grad]
    found: _Gradients = [None] * len(inputs)
    if live and inputs:
        sources, given = zip(*live, strict=True)
        found = _torch.pull_back(sources, given, inputs)
    return [torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)]


def _reached(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """The positions of the `inputs`, which are leaves, that a gradient of `outputs` would reach."""
    leaves = {id(x) for x in outputs if x.requires_grad} | {id(leaf) for leaf in leaves_behind(outputs)}
    return {i for i, x in enumerate(inputs) if id(x) in leaves}


def _note_twins(scope: Scope, results: Sequence[Tensor], outputs: Sequence[Tensor], bounds: Sequence[_Bound]) -> None:
    """Tell the tracer of each result that plain Python would give as a tensor that exists already."""
    known = {id(at_level(own, 0).untyped_storage()): at_level(operand, 0) for own, operand in bounds}
    for result, output in zip(results, outputs, strict=True):
        result, output = at_level(result, 0), at_level(output, 0)
        twin = known.setdefault(id(output.untyped_storage()), result if scope.owns(output) else output)
        if twin is not result:
            scope.tracer.may_be_one(result, twin)


# Loops


class Schedule(NamedTuple):
    """When a loop's body runs. The fields are those of `Loop`."""

    length: int | None
    reverse: bool = False
    is_conditional: bool = False
    limit: View | None = None


@dataclasses.dataclass
class _Repeated:
    """What the body of a backward loop takes over from the forward loop."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    #: The forward body's carries, rows and random draws, which all are rows now.
    rows: list[Row] = dataclasses.field(default_factory=list)
    stepped: list[_Bound] = dataclasses.field(default_factory=list)
    shared: list[_Bound] = dataclasses.field(default_factory=list)


class _TracedLoop(NamedTuple):
    """All that the backward pass of a loop needs. The tensors are as one level of reverse mode sees them."""

    tracer: Tracer
    schedule: Schedule
    steps: list[Step]
    kept_rows: list[Row]
    carries: list[Tensor]
    rows: list[Tensor]
    shared: list[Tensor]
    outputs: list[Tensor]


def trace_loop(
    tracer: Tracer, body: Body, init: Sequence[Tensor], xs: Sequence[Tensor], schedule: Schedule
) -> tuple[list[Tensor], list[Tensor]]:
    """Record a loop over the first dim of `xs`, and return its last carries and its stacked values."""
    init, xs = list(map(context.captured, init)), list(map(context.captured, xs))
    with _torch.without_function_modes():
        return _trace_loop(tracer, body, init, xs, schedule, None)


def _trace_loop(
    tracer: Tracer,
    body: Body,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    schedule: Schedule,
    repeated: _Repeated | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """`trace_loop`, or with `repeated` a backward loop, whose body is not the user's and closes over nothing new."""
    kinds = [kind_of(x) for x in init]
    counter = Buffer(torch.int64, next((x.device for x in (*xs, *init)), torch.device("cpu")), (), ())
    while True:  # a carry is mapped, or has a derivative, if it does at the start or after any step
        with tracer.inside(Scope(tracer, tracer.scope, captures=repeated is None)) as scope:
            carries = [scope.placeholder(x, kind) for x, kind in zip(init, kinds, strict=True)]
            rows = [scope.placeholder(x, kind_of(x), skip=1) for x in xs]
            with context.setting("steps", (*context.current.steps, tracer.tensor_for(counter))):
                with tracer.users_code() if repeated is None else contextlib.nullcontext():
                    nexts, ys = [list(map(context.captured, side)) for side in body(carries, rows)]
            wider = [kind.union(kind_of(x)) for kind, x in zip(kinds, nexts, strict=True)]
            if wider == kinds:
                output_kinds = kinds + list(map(kind_of, ys))
                outputs = scope.transforms.unwrap(nexts + ys, output_kinds)
                views = list(map(tracer.plain_view, outputs[0]))
                break
        kinds = wider
    if repeated is None:
        scope.check_gradients_stay_inside([x for parts in outputs.values() for x in parts])
    firsts, stepped = list(map(_Bound, carries, init)), list(map(_Bound, rows, xs))
    shared = _shared_with(scope)
    scope.check_own_gradients(firsts + stepped + shared)
    scope.check_own_gradients([*zip(carries, nexts, strict=True), *[(own, own) for own, _ in stepped + shared]])
    loop = _loop_step(scope, schedule, firsts, stepped, views, counter, repeated or _Repeated())
    if repeated is not None:
        stepped, shared = repeated.stepped + stepped, repeated.shared + shared
    results = _loop_results(scope, loop, firsts, stepped, shared, outputs, output_kinds)
    if repeated is None:  # an eager loop starts from a copy of its first carry
        _note_twins(scope, results[: len(init)], nexts, stepped + shared)
    return results[: len(init)], results[len(init) : len(output_kinds)]


def _loop_step(
    scope: Scope,
    schedule: Schedule,
    firsts: list[_Bound],
    stepped: list[_Bound],
    outputs: list[View],
    counter: Buffer,
    repeated: _Repeated,
) -> Loop:
    """Append a traced body to the graph. Its last carry counts the steps, and is dropped later if nothing reads it."""
    tracer = scope.tracer
    inputs = _Inputs.of(scope.transforms, firsts).buffers_and_views(tracer)
    carries = [Carry(*pair, after, after.new_buffer()) for pair, after in zip(inputs, outputs, strict=False)]
    rows = repeated.rows + [Row(*pair) for pair in _Inputs.of(scope.transforms, stepped, 1).buffers_and_views(tracer)]
    stacks = [Stack(value, value.new_buffer(schedule.length or 0)) for value in outputs[len(carries) :]]

    first, following, final = [counter.whole.new_buffer() for _ in range(3)]
    if schedule.reverse and schedule.limit is not None:
        tracer.add(aten.sub.Tensor, (schedule.limit, 1), first)
    else:
        start = (schedule.length or 0) - 1 if schedule.reverse else 0
        tracer.steps.append(
            Call(aten.full.default, ([], start), {"dtype": torch.int64, "device": first.device}, [first])
        )
    count = Call(aten.add.Tensor, (counter.whole, -1 if schedule.reverse else 1), {}, [following])
    carries.append(Carry(counter, first.whole, following.whole, final))

    length, reverse, is_conditional, limit = schedule
    body = [*repeated.steps, *scope.steps, count]
    tracer.steps.append(
        loop := Loop(body, length, reverse, carries, rows, stacks, is_conditional, limit, tracer.origin())
    )
    return loop


def _loop_results(
    scope: Scope,
    loop: Loop,
    firsts: list[_Bound],
    stepped: list[_Bound],
    shared: list[_Bound],
    outputs: _ByLevel,
    kinds: list[Kind],
) -> list[Tensor]:
    """Tensors for the last carries and the stacks of a loop, with a backward pass at each level that needs one."""
    tracer, transforms, (*carries, counter) = scope.tracer, scope.transforms, loop.carries
    buffers = [carry.final for carry in carries] + [stack.stacked for stack in loop.stacks]
    dims = [0] * len(firsts) + [1] * (len(kinds) - len(firsts))
    if not (torch.is_grad_enabled() and any(kind.is_tracked for kind in kinds)):
        return transforms.wrap(list(map(tracer.tensor_for, buffers)), kinds, dims, lambda _, parts, kinds: parts)

    # The backward pass needs each step's carries and random draws. It can be differentiated in the carries too.
    repeatable, draws = without_draws(loop.body)
    kept = [] if loop.length is None else [carry.buffer for carry in carries] + draws
    kept_stacks = [Stack(buffer.whole, buffer.whole.new_buffer(loop.length or 0)) for buffer in kept]
    kept_rows = loop.rows + [Row(stack.value.buffer, stack.stacked.whole) for stack in kept_stacks]
    loop.stacks += kept_stacks
    if kept:
        buffers += [stack.stacked for stack in kept_stacks[: len(carries)]]
        kinds, dims = kinds + kinds[: len(firsts)], dims + [1] * len(firsts)
    backward = Schedule(loop.length, not loop.reverse, limit=counter.final.whole if loop.is_conditional else loop.limit)
    groups = [_Inputs.of(transforms, firsts), _Inputs.of(transforms, stepped, 1), _Inputs.of(transforms, shared)]

    def track(level: int, results: list[Tensor], _: list[Kind]) -> list[Tensor]:
        own_carries, own_rows, own_shared = [group.placeholders[level] for group in groups]
        earlier = own_carries if kept else []
        own = outputs[level] + earlier
        traced = _TracedLoop(tracer, backward, repeatable, kept_rows, own_carries, own_rows, own_shared, own)
        # A loop that may take no step may give its first carries.
        is_tracked = [x.requires_grad for x in (own_carries + own[len(own_carries) :] if loop.is_conditional else own)]
        operands = [x for group in groups for x in group.operands[level]]
        return _attached(level, operands, results, is_tracked, functools.partial(_backward_loop, traced), len(earlier))

    return transforms.wrap(list(map(tracer.tensor_for, buffers)), kinds, dims, track)


def _backward_loop(
    loop: _TracedLoop, saved: Sequence[Tensor], needed: Sequence[bool], gradients: _Gradients
) -> _Gradients:
    """The gradient of each operand of a loop, from those of its results.

    The backward loop carries the gradients of the carries, and sums for the shared operands. It stacks those of rows.
    """
    if loop.schedule.length is None:
        raise RuntimeError(
            "inside tdfunc.jit, a gradient through while_loop needs room for each step's carry. Give the loop "
            "max_steps=, or give it a gradient of your own with tdfunc.custom_vjp, or detach its inputs."
        )
    inputs = loop.carries + loop.rows + loop.shared
    first_row, first_shared = len(loop.carries), len(loop.carries) + len(loop.rows)
    operands, earlier_carries = saved[: len(inputs)], saved[len(inputs) :]
    given = {i: x for i, x in enumerate(gradients) if x is not None}
    for_stacks = [i for i in given if i >= first_row and loop.outputs[i].requires_grad]
    wanted = [i for i, x in enumerate(inputs) if x.requires_grad and (i < first_row or needed[i])]

    # An output that no gradient reaches must stay out of the pass, since zero times an infinite slope is NaN.
    sources = [i for i in given if i < first_row] + for_stacks
    while True:
        reached = _reached([loop.outputs[i] for i in sources], inputs)
        more = [i for i in range(first_row) if i in reached and i not in sources]
        if not more:
            break
        sources += more
    carried = sorted([i for i in sources if i < first_row])
    summed = [i for i in wanted if i >= first_shared and i in reached]
    stacked = [i for i in wanted if first_row <= i < first_shared and i in reached]
    targets = carried + summed + stacked
    if not targets:
        return [None] * len(inputs)

    def body(carries: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = [loop.outputs[i] for i in carried + for_stacks]
        found = _pulled_back(outputs, carries[: len(carried)] + rows, [inputs[i] for i in targets])
        sums = [total + x for total, x in zip(carries[len(carried) :], found[len(carried) :], strict=False)]
        return found[: len(carried)] + sums, found[len(carried) + len(summed) :]

    init = [given[i] if i in given and i < first_row else torch.zeros_like(operands[i]) for i in carried + summed]
    bounds = list(map(_Bound, inputs, [*earlier_carries, *operands[first_row:]]))
    repeated = _Repeated(loop.steps, loop.kept_rows, bounds[:first_shared], bounds[first_shared:])
    finals, stacks = _trace_loop(loop.tracer, body, init, [given[i] for i in for_stacks], loop.schedule, repeated)
    results = dict(zip(targets, finals + stacks, strict=True))
    return [results.get(i) for i in range(len(inputs))]


# Branches


@dataclasses.dataclass
class TracedCase:
    """One case of a branch, whose code has run in `scope`."""

    scope: Scope
    outputs: list[Tensor]
    #: In a backward pass, the placeholders that it takes over from the forward case, or has for gradients.
    bounds: list[_Bound] = dataclasses.field(default_factory=list)


class _KeptCase(NamedTuple):
    """What the backward pass needs of a case. The tensors are as one level of reverse mode sees them."""

    steps: list[Step]
    inputs: list[Tensor]
    outputs: list[Tensor]


def trace_branch(tracer: Tracer, index: Tensor, cases: Sequence[TracedCase]) -> list[Tensor]:
    """Record a branch whose cases have outputs of the same shapes, and return its results. `index` is not mapped."""
    for case in cases:
        with tracer.inside(case.scope):
            case.outputs = list(map(context.captured, case.outputs))
    with _torch.without_function_modes():
        return _trace_branch(tracer, tracer.plain_view(index), cases, is_backward=False)


def _trace_branch(tracer: Tracer, index: View, cases: Sequence[TracedCase], is_backward: bool) -> list[Tensor]:
    transforms = cases[0].scope.transforms
    columns = zip(*[case.outputs for case in cases], strict=True)
    kinds = [functools.reduce(Kind.union, map(kind_of, column)) for column in columns]
    outputs, bodies = [], []
    for case in cases:
        with tracer.inside(case.scope):
            outputs.append(transforms.unwrap(case.outputs, kinds))
            bodies.append(Case(case.scope.steps, list(map(tracer.plain_view, outputs[-1][0]))))
        if not is_backward:
            case.scope.check_gradients_stay_inside([x for parts in outputs[-1].values() for x in parts])
    bounds = [case.bounds + _shared_with(case.scope) for case in cases]
    for case, own in zip(cases, bounds, strict=True):
        case.scope.check_own_gradients(own)
    buffers = [view.new_buffer() for view in bodies[0].outputs]
    tracer.steps.append(branch := Branch(index, bodies, list(buffers), tracer.origin()))
    repeatable = [_keeping_draws(branch, body) for body in bodies]
    groups = [_Inputs.of(transforms, own) for own in bounds]

    def track(level: int, results: list[Tensor], kinds: list[Kind]) -> list[Tensor]:
        per_case = zip(repeatable, groups, outputs, strict=True)
        kept = [_KeptCase(steps, group.placeholders[level], own[level]) for steps, group, own in per_case]
        operands = [x for group in groups for x in group.operands[level]]
        backward = functools.partial(_backward_branch, tracer, index, kept)
        return _attached(level, operands, results, [level in kind.tracked for kind in kinds], backward)

    results = transforms.wrap(list(map(tracer.tensor_for, buffers)), kinds, track=track)
    for case, own in zip(cases, bounds, strict=True) if not is_backward else ():
        _note_twins(case.scope, results, case.outputs, own)
    return results


def _keeping_draws(branch: Branch, case: Case) -> list[Step]:
    """The steps that repeat a case. Its random draws become further results of the branch, for those to read."""
    steps, draws = without_draws(case.body)
    for draw in draws:
        branch.results.append(kept := draw.whole.new_buffer())
        steps.insert(0, Call(operations.copy, (kept.whole,), {}, [draw]))
        for other in branch.cases:
            if other is not case:
                unused, options = draw.whole.new_buffer(), {"dtype": draw.dtype, "device": draw.device}
                other.body.append(Call(aten.zeros.default, (list(draw.shape),), options, [unused]))
            other.outputs.append(draw.whole if other is case else unused.whole)
    return steps


def _backward_branch(
    tracer: Tracer,
    index: View,
    cases: list[_KeptCase],
    operands: Sequence[Tensor],
    needed: Sequence[bool],
    gradients: _Gradients,
) -> _Gradients:
    """The gradient of each operand of a branch. Those of the cases that did not run are zeros."""
    inputs = [x for case in cases for x in case.inputs]
    owners = [case for case in cases for _ in case.inputs]
    given = {i: x for i, x in enumerate(gradients) if x is not None}
    reached = _reached([case.outputs[i] for case in cases for i in given], inputs)
    targets = [i for i in sorted(reached) if needed[i]]
    if not targets:
        return [None] * len(inputs)
    backward_cases = []
    for case in cases:
        scope = Scope(tracer, tracer.scope, captures=False)
        scope.steps += case.steps
        with tracer.inside(scope):
            own_gradients = [scope.bind(x) for x in given.values()]
            own = [i for i in targets if owners[i] is case]
            found = _pulled_back([case.outputs[i] for i in given], own_gradients, [inputs[i] for i in own])
            by_input = dict(zip(own, found, strict=True))
            outputs = [by_input[i] if i in by_input else torch.zeros_like(inputs[i]) for i in targets]
        bounds = [_Bound(x, operands[i]) for i, x in enumerate(inputs) if owners[i] is case]
        backward_cases.append(TracedCase(scope, outputs, bounds))
    results = dict(zip(targets, _trace_branch(tracer, index, backward_cases, is_backward=True), strict=True))
    return [results.get(i) for i in range(len(inputs))]
