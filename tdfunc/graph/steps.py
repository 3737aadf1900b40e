"""The graph that a trace records: steps that make buffers, which later steps read through views.

No step changes a buffer. A write in place makes a new one, and operations such as `transpose` are no steps at all: they
only give another view.
"""

import dataclasses
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tdfunc.typing import Shape


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """The strides of a tensor of this shape in row-major order."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether these strides reach each element of a block of memory exactly once, in any order of the dims."""
    step = 1
    for stride, size in sorted([(stride, size) for size, stride in zip(shape, strides, strict=True) if size != 1]):
        if stride != step:
            return 0 in shape
        step *= size
    return True


@dataclasses.dataclass(eq=False)
class Buffer:
    """A block of memory that one step fills, or that is given from outside. Its strides are dense."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape

    @property
    def whole(self) -> "View":
        return View(self, self.shape, self.strides, 0)


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor, as some elements of a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    def new_buffer(self, *leading: int) -> Buffer:
        """A contiguous buffer for a copy of this view, or for a stack of copies with these leading dims."""
        shape = (*leading, *self.shape)
        return Buffer(self.dtype, self.buffer.device, shape, contiguous_strides(shape))


class Origin(NamedTuple):
    """The user's line that a step came from. For a step of a backward pass, it is the line of the forward one."""

    file: str = ""
    line: int = 0
    is_backward: bool = False

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}{", in its backward pass" * self.is_backward}\n    {self.code}'


@dataclasses.dataclass(eq=False)
class Call:
    """`op(*args, **kwargs)`, where each view stands for a tensor. What it returns fills the results.

    A call without results is there for its effect, as a check or a callback is. Those run in order, once each time that
    they are reached: no pass may drop, move or repeat one.
    """

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Buffer]
    #: Whether it draws from one of torch's generators, so that it can be neither dropped nor repeated.
    is_random: bool = False
    origin: Origin = dataclasses.field(default_factory=Origin)
    #: For each result, its position among the `returned_values`.
    positions: Sequence[int] = (0,)

    def reads(self) -> list[View]:
        return views_in([self.args, list(self.kwargs.values())])


class Carry(NamedTuple):
    """`buffer` holds `first` in a loop's first step, and the last step's `next` in each later one."""

    buffer: Buffer
    first: View
    next: View
    #: Gets the last `next`.
    final: Buffer


class Row(NamedTuple):
    """In step `i` of a loop, `buffer` holds row `i` of `rows`."""

    buffer: Buffer
    rows: View


class Stack(NamedTuple):
    """Row `i` of `stacked` gets the `value` of a loop's step `i`."""

    value: View
    stacked: Buffer


@dataclasses.dataclass(eq=False)
class Loop:
    """Steps that run several times. They may also read any buffer that was filled before the loop."""

    body: list["Step"]
    #: The number of rows, and the most steps that it takes. `None` for a loop that only `is_conditional` ends.
    length: int | None
    reverse: bool
    carries: list[Carry]
    rows: list[Row]
    stacks: list[Stack]
    #: Whether it ends as soon as the first carry, a boolean without dims, is false. That is tested before each step.
    is_conditional: bool = False
    #: An int64 without dims, from 0 to `length`. Only the rows before it are visited, in either direction.
    #: The rows of a stack for which no step ran, here or in a conditional loop, hold anything and cost no time.
    limit: View | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)

    @property
    def results(self) -> list[Buffer]:
        return [carry.final for carry in self.carries] + [stack.stacked for stack in self.stacks]

    @property
    def is_random(self) -> bool:
        return any(step.is_random for step in self.body)

    def body_outputs(self) -> list[View]:
        return [carry.next for carry in self.carries] + [stack.value for stack in self.stacks]

    def reads(self) -> list[View]:
        inside = {carry.buffer for carry in self.carries} | {row.buffer for row in self.rows}
        inside.update(result for step in self.body for result in step.results)
        body_reads = [view for step in self.body for view in step.reads()] + self.body_outputs()
        own = [carry.first for carry in self.carries] + [row.rows for row in self.rows] + views_in(self.limit)
        return own + [view for view in body_reads if view.buffer not in inside]


class Case(NamedTuple):
    """One way through a branch. Its steps and outputs may read any buffer that was filled before the branch."""

    body: list["Step"]
    outputs: list[View]

    def reads(self) -> list[View]:
        inside = {result for step in self.body for result in step.results}
        views = [view for step in self.body for view in step.reads()] + self.outputs
        return [view for view in views if view.buffer not in inside]


@dataclasses.dataclass(eq=False)
class Branch:
    """Runs one of its cases, whose outputs fill the results. Those are contiguous."""

    #: Which case runs: an int64 without dims that is in range, or a boolean, which picks case 1 if it is true.
    index: View
    cases: list[Case]
    results: list[Buffer]
    origin: Origin = dataclasses.field(default_factory=Origin)

    @property
    def is_random(self) -> bool:
        return any(step.is_random for case in self.cases for step in case.body)

    def reads(self) -> list[View]:
        return [self.index, *[view for case in self.cases for view in case.reads()]]


Step: TypeAlias = Call | Loop | Branch


def bodies_of(step: Step) -> list[list[Step]]:
    """The lists of steps directly inside a step."""
    if isinstance(step, Call):
        return []
    return [step.body] if isinstance(step, Loop) else [case.body for case in step.cases]


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """These steps and all that are inside them, each before its own."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from all_steps(body)


class Graph(NamedTuple):
    """A function from contiguous tensors to new tensors."""

    inputs: list[Buffer]
    steps: list[Step]
    outputs: list[View]

    def __str__(self) -> str:
        from tdfunc.graph.printer import graph_text  # it imports this file

        return graph_text(self)


#: Computes a graph's outputs from its inputs.
Program: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
#: Turns a graph into something that runs.
Backend: TypeAlias = Callable[[Graph], Program]


def views_in(value: object) -> list[View]:
    """The views in an operation's argument, which may be a list."""
    if isinstance(value, (list, tuple)):
        return [view for item in value for view in views_in(item)]
    return [value] if isinstance(value, View) else []


def map_arguments(fn: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """An operation's arguments, with `fn` applied to each instance of `kind` among them."""
    if isinstance(value, kind):
        return fn(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([map_arguments(fn, kind, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(fn, kind, item) for key, item in value.items()}
    return value


def tensors_among(value: object) -> Iterator[Tensor]:
    """The tensors in an operation's arguments or result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_among(item)


def returned_values(result: object) -> list[Any]:
    """All that an operation returned, in a flat list. A kernel may give `None` for a result that was not asked for."""
    return [x for item in result for x in returned_values(item)] if isinstance(result, (list, tuple)) else [result]


def pruned(steps: Sequence[Step], outputs: Iterable[View]) -> tuple[list[Step], set[Buffer]]:
    """The steps that `outputs` need, along with checks and random draws; and the buffers that those read."""
    needed = {view.buffer for view in outputs}
    kept = []
    for step in reversed(steps):
        if isinstance(step, Loop):
            step = _pruned_loop(step, needed)
            wanted = bool(step.body) or not needed.isdisjoint(step.results)
        elif isinstance(step, Branch):
            step = _pruned_branch(step, needed)
            wanted = bool(step.results) or any(case.body for case in step.cases)
        else:
            wanted = step.is_random or not step.results or not needed.isdisjoint(step.results)
        if wanted:
            kept.append(step)
            needed.update(view.buffer for view in step.reads())
    return kept[::-1], needed


def _pruned_loop(loop: Loop, needed: set[Buffer]) -> Loop:
    stacks = [stack for stack in loop.stacks if stack.stacked in needed]
    used = {carry.buffer for carry in loop.carries if carry.final in needed}
    if loop.is_conditional:
        used.add(loop.carries[0].buffer)
    while True:  # a carry is needed if another that is needed reads it
        carries = [carry for carry in loop.carries if carry.buffer in used]
        body, read = pruned(loop.body, [carry.next for carry in carries] + [stack.value for stack in stacks])
        used |= read
        if len(carries) == sum(carry.buffer in used for carry in loop.carries):
            rows = [row for row in loop.rows if row.buffer in used]
            return dataclasses.replace(loop, body=body, carries=carries, rows=rows, stacks=stacks)


def _pruned_branch(branch: Branch, needed: set[Buffer]) -> Branch:
    kept = [i for i, result in enumerate(branch.results) if result in needed]
    outputs = [[case.outputs[i] for i in kept] for case in branch.cases]
    cases = [Case(pruned(case.body, own)[0], own) for case, own in zip(branch.cases, outputs, strict=True)]
    return dataclasses.replace(branch, cases=cases, results=[branch.results[i] for i in kept])


def without_draws(steps: Sequence[Step]) -> tuple[list[Step], list[Buffer]]:
    """The steps that can be run again for a backward pass, and the random results that must be kept for them."""
    draws = [result for step in steps if step.is_random for result in step.results]
    return _without_effects([step for step in steps if not step.is_random]), draws


def _without_effects(steps: Sequence[Step]) -> list[Step]:
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            step = dataclasses.replace(step, body=_without_effects(step.body))
        elif isinstance(step, Branch):
            cases = [Case(_without_effects(body), outputs) for body, outputs in step.cases]
            step = dataclasses.replace(step, cases=cases)
        if step.results:
            kept.append(step)
    return kept
