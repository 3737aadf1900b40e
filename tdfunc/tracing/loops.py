"""Tracing a loop's body once, under whichever `vmap` and `grad` transforms are running.

The body runs in place, on placeholders that are wrapped as the loop's inputs are, so `vmap` needs no rule for loops:
it maps the body as it maps any code, and the tracer below it records the result.

For a gradient, the body's autograd graph is kept. The backward pass is another loop, in the other direction, whose body
repeats the recorded steps and then runs that graph backward. No Python code of the user's runs again, so nothing that
has changed since can matter, and the backward loop can be differentiated in the same way.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph import operations
from tdfunc.graph.steps import Buffer, Carry, Loop, Row, Stack, Step, View, without_draws
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.tracer import Tracer
from tdfunc.tracing.wrappers import Kind, at_level, kind_of, leaves_behind, mapped_like

#: Takes the carries and a row of each `xs`, and gives the next carries and the values to stack.
Body: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Schedule(NamedTuple):
    """When a loop's body runs. The fields are those of `graph.Loop`."""

    length: int | None
    reverse: bool = False
    gate: View | None = None


class _Bound(NamedTuple):
    """A placeholder of a body, and the tensor outside the loop that it stands for."""

    placeholder: Tensor
    operand: Tensor


@dataclasses.dataclass
class _Repeated:
    """What the body of a backward loop takes over from the forward loop."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    #: The forward body's carries, rows and random draws, which all are rows now.
    rows: list[Row] = dataclasses.field(default_factory=list)
    stepped: list[_Bound] = dataclasses.field(default_factory=list)
    shared: list[_Bound] = dataclasses.field(default_factory=list)


class _Seen(NamedTuple):
    """A body's placeholders and outputs, as one level of differentiation sees them."""

    carries: list[Tensor]
    rows: list[Tensor]
    shared: list[Tensor]
    outputs: list[Tensor]


@dataclasses.dataclass
class _Traced:
    """All that the backward pass of a loop needs."""

    tracer: Tracer
    schedule: Schedule
    steps: list[Step]
    rows: list[Row]
    by_level: dict[int, _Seen]


def trace_loop(
    tracer: Tracer,
    body: Body,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    schedule: Schedule,
) -> tuple[list[Tensor], list[Tensor]]:
    """Record a loop over the first dim of `xs`, and return its last carries and its stacked values."""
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
    outer = tracer.scope
    init, xs = [outer.capture(x) for x in init], [outer.capture(x) for x in xs]
    kinds = [kind_of(x) for x in init]
    while True:  # a carry is mapped, or needs a gradient, if it does at the start or after any step
        with tracer.inner_scope(captures=repeated is None) as scope:
            carries = [scope.placeholder(x, kind) for x, kind in zip(init, kinds, strict=True)]
            rows = [scope.placeholder(x, kind_of(x), skip=1) for x in xs]
            with _torch.with_function_modes() if repeated is None else contextlib.nullcontext():
                results = body(carries, rows)
            nexts, ys = ([scope.capture(x) for x in side] for side in results)
            wider = [kind.union(kind_of(x)) for kind, x in zip(kinds, nexts, strict=True)]
            if wider == kinds:
                nexts = [mapped_like(x, carry) for x, carry in zip(nexts, carries, strict=True)]
                ys = [mapped_like(y, scope.placeholder(y, Kind(kind_of(y).mapped))) for y in ys]
                views = [tracer.plain_view(x) for x in (*nexts, *ys)]
                break
        kinds = wider
    if repeated is None:
        scope.check_gradients_stay_inside([*nexts, *ys])
    firsts = [_Bound(carry, mapped_like(x, carry)) for carry, x in zip(carries, init, strict=True)]
    stepped = [_Bound(row, mapped_like(x, _stack_of(scope, row, len(x)))) for row, x in zip(rows, xs, strict=True)]
    shared = [_Bound(own, mapped_like(outer.capture(x), own)) for x, own in scope.captures.values()]
    return _record(scope, schedule, firsts, stepped, shared, [*nexts, *ys], views, repeated or _Repeated())


def _buffer(tracer: Tracer, placeholder: Tensor) -> Buffer:
    return tracer.plain_view(placeholder).buffer


def _stack_of(scope: Scope, row: Tensor, length: int, buffer: Buffer | None = None) -> Tensor:
    """A tensor for `length` values like `row`. In memory the steps come first, and then the mapped dims."""
    plain = scope.tracer.tensor_for(buffer or scope.tracer.plain_view(row).new_buffer(length))
    return scope.transforms.wrap(plain, Kind(kind_of(row).mapped), first_mapped_dim=1)


def _record(
    scope: Scope,
    schedule: Schedule,
    firsts: list[_Bound],
    stepped: list[_Bound],
    shared: list[_Bound],
    outputs: list[Tensor],
    views: list[View],
    repeated: _Repeated,
) -> tuple[list[Tensor], list[Tensor]]:
    """Append a traced body to the graph as a loop, and make tensors for its results."""
    tracer, count, length = scope.tracer, len(firsts), schedule.length or 0

    def view(bound: _Bound) -> View:
        return tracer.plain_view(bound.operand)

    for bound in shared:
        tracer.add(operations.copy, (view(bound),), _buffer(tracer, bound.placeholder))
    carries = [
        Carry(_buffer(tracer, bound.placeholder), view(bound), after, after.new_buffer())
        for bound, after in zip(firsts, views, strict=False)
    ]
    rows = repeated.rows + [Row(_buffer(tracer, bound.placeholder), view(bound)) for bound in stepped]
    steps = repeated.steps + scope.steps
    is_tracked = any(kind_of(x).tracked for x in outputs)
    repeatable, draws = without_draws(steps)
    kept = [carry.buffer for carry in carries] + draws if is_tracked and length else []  # for the backward pass
    stacks = [Stack(value, value.new_buffer(length)) for value in views[count:] + [each.whole for each in kept]]
    loop = Loop(steps, schedule.length, schedule.reverse, carries, rows, stacks, schedule.gate, schedule.length is None)
    tracer.steps.append(loop)

    results = [
        scope.transforms.wrap(tracer.tensor_for(carry.final), Kind(kind_of(bound.placeholder).mapped))
        for carry, bound in zip(carries, firsts, strict=True)
    ]
    if is_tracked and length:
        outputs = outputs + [bound.placeholder for bound in firsts]
    results += [_stack_of(scope, y, length, stack.stacked) for y, stack in zip(outputs[count:], stacks, strict=False)]
    if is_tracked:
        groups = firsts, repeated.stepped + stepped, repeated.shared + shared
        seen = [[bound.placeholder for bound in group] for group in groups] + [outputs]
        by_level = {
            level: _Seen(*[[at_level(x, level) for x in group] for group in seen])
            for level in scope.transforms.grad_levels
        }
        kept_stacks = zip(kept, stacks[len(stacks) - len(kept) :], strict=True)
        kept_rows = rows + [Row(buffer, stack.stacked.whole) for buffer, stack in kept_stacks]
        operands = [bound.operand for group in groups for bound in group]
        traced = _Traced(tracer, schedule, repeatable, kept_rows, by_level)
        results = list(_Differentiate.apply(traced, len(operands), *operands, *results))
    return results[:count], results[count : len(views)]


class _Differentiate(torch.autograd.Function):
    """Takes a loop's operands and then its results, and gives the results again, now with a backward pass."""

    @staticmethod
    def forward(traced: _Traced, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.clone() for x in tensors[count:]])

    @staticmethod
    def vmap(info: Any, in_dims: Any, traced: _Traced, count: int, *tensors: Tensor) -> Any:
        return _Differentiate.apply(traced, count, *tensors), in_dims[2 + count :]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.traced, count, *tensors = inputs
        ctx.seen = seen = ctx.traced.by_level[_torch.transform_level() or 0]
        carries = len(seen.carries)
        tracked = [x.requires_grad for x in seen.carries + seen.outputs[carries:]]
        ctx.mark_non_differentiable(*[x for x, is_tracked in zip(output, tracked, strict=True) if not is_tracked])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[:count], *output[len(output) - carries :])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.traced.schedule.length is None:
            raise RuntimeError(
                "inside tdfunc.jit there is no gradient through while_loop, whose number of steps is not known. Use "
                "tdfunc.scan with the most steps that it may take and tdfunc.cond in its body, or detach its inputs."
            )
        with _torch.without_function_modes():
            found = _backward_loop(ctx.traced, ctx.seen, ctx.saved_tensors, ctx.needs_input_grad[2:], gradients)
        return None, None, *found, *[None] * len(gradients)


def _backward_loop(
    traced: _Traced, seen: _Seen, saved: Sequence[Tensor], needed: Sequence[bool], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradient of each operand of a loop, from those of its results.

    The backward loop carries the gradients of the carries, and sums for the shared operands. It stacks those of rows.
    """
    inputs = seen.carries + seen.rows + seen.shared
    first_row, first_shared = len(seen.carries), len(seen.carries) + len(seen.rows)
    operands, earlier_carries = saved[: len(inputs)], saved[len(inputs) :]
    given = [i for i in range(first_row, len(gradients)) if gradients[i] is not None and seen.outputs[i].requires_grad]
    wanted = [i for i, x in enumerate(inputs) if x.requires_grad and (i < first_row or needed[i])]

    # An output that no gradient reaches must stay out of the pass, since zero times an infinite slope is NaN.
    sources = [i for i in range(first_row) if gradients[i] is not None] + given
    while True:
        reached = _reached([seen.outputs[i] for i in sources], inputs)
        more = [i for i in range(first_row) if i in reached and i not in sources]
        if not more:
            break
        sources += more
    carried = sorted([i for i in sources if i < first_row])
    summed = [i for i in wanted if i >= first_shared and i in reached]
    stacked = [i for i in wanted if first_row <= i < first_shared and i in reached]
    targets = carried + summed + stacked

    def body(carries: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = zip(carried + given, carries[: len(carried)] + rows, strict=True)
        live = {i: gradient for i, gradient in pairs if seen.outputs[i].requires_grad}
        found = (
            torch.autograd.grad(
                [seen.outputs[i] for i in live],
                [inputs[i] for i in targets],
                list(live.values()),
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            if live
            else [None] * len(targets)
        )
        by_input = {i: torch.zeros_like(inputs[i]) if g is None else g for i, g in zip(targets, found, strict=True)}
        sums = [total + by_input[i] for i, total in zip(summed, carries[len(carried) :], strict=True)]
        return [by_input[i] for i in carried] + sums, [by_input[i] for i in stacked]

    if not targets:
        return [None] * len(inputs)
    start = {i: gradients[i] if i < first_row else None for i in carried + summed}
    init = [torch.zeros_like(operands[i]) if gradient is None else gradient for i, gradient in start.items()]
    bounds = list(map(_Bound, inputs, [*earlier_carries, *operands[first_row:]]))
    repeated = _Repeated(traced.steps, traced.rows, bounds[:first_shared], bounds[first_shared:])
    schedule = traced.schedule._replace(reverse=not traced.schedule.reverse)
    finals, stacks = _trace_loop(traced.tracer, body, init, [gradients[i] for i in given], schedule, repeated)  # type: ignore[misc]
    results = dict(zip(targets, finals + stacks, strict=True))
    return [results.get(i) for i in range(len(inputs))]


def _reached(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> set[int]:
    """The positions of the `inputs`, which are leaves, that a gradient of `outputs` would reach."""
    leaves = {id(x) for x in outputs if x.requires_grad} | {id(leaf) for leaf in leaves_behind(outputs)}
    return {i for i, x in enumerate(inputs) if id(x) in leaves}
