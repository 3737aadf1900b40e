"""The values of a graph's buffers while it is lowered.

A buffer's value stays an expression for as long as that is cheap, and is stored only when something needs it in memory.
Reading an expression through a view changes its strides, so slices, transposes and copies cost nothing.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence

from tdfunc.backends.cpu.statements import (
    Access,
    Apply,
    Block,
    Copy,
    Expression,
    Failure,
    Kernel,
    Reduction,
    Statement,
    Store,
    accesses_in,
    as_load,
    blocks_of,
    can_fail,
    cost_of,
    parts_of,
    restrided,
    with_accesses,
)
from tdfunc.graph.steps import Buffer, Origin, Step, View, is_dense
from tdfunc.typing import Shape

#: A longer expression is stored, which keeps each loop body short enough for the C++ compiler.
_LONGEST_EXPRESSION = 48


class Unsupported(Exception):
    """A step has no native form, so torch must run it. It is raised before any of the step's results is defined."""


@dataclasses.dataclass
class _Value:
    expression: Expression
    #: Where a statement that stores it goes, which is outside a loop if the buffer was filled there.
    home: "Values"


def _is_free(expression: Expression) -> bool:
    """Whether computing an expression again is no worse than reading its result."""
    if isinstance(expression, Access):
        return not expression.lookups
    return all(access.block is None for access in accesses_in(expression)) and all(
        part.operation.cost <= 2 or not accesses_in(part) for part in parts_of(expression) if isinstance(part, Apply)
    )


def _same_layout(shape: Shape, strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def _through(expression: Expression, view: View) -> Expression | None:
    """The expression of a buffer as one for a view of it, or `None` if no strides can say that."""
    buffer = view.buffer
    if view.shape == buffer.shape and not view.offset and _same_layout(view.shape, view.strides, buffer.strides):
        return expression
    if 0 in view.shape:
        return with_accesses(expression, lambda access: restrided(access, [0] * len(view.shape)))
    inner = accesses_in(expression)
    runs: list[list[int]] = []  # the innermost dim and the size of each run of dims that all accesses treat as one
    for dim in sorted([d for d, size in enumerate(buffer.shape) if size > 1], key=buffer.strides.__getitem__):
        if runs and all(a.strides[dim] == a.strides[runs[-1][0]] * runs[-1][1] for a in inner):
            runs[-1][1] *= buffer.shape[dim]
        else:
            runs.append([dim, buffer.shape[dim]])
    start = {dim: view.offset // buffer.strides[dim] % size for dim, size in runs}
    reach, moves = dict(start), []
    for count, stride in zip(view.shape, view.strides, strict=True):
        move = None
        if count > 1 and stride:
            dim = next((dim for dim, size in runs if stride < buffer.strides[dim] * size), -1)
            if dim < 0 or stride % buffer.strides[dim]:
                return None
            move = dim, stride // buffer.strides[dim]
            reach[dim] += move[1] * (count - 1)
        moves.append(move)
    if any(reach[dim] >= size for dim, size in runs):
        return None

    def change(access: Access) -> Access:
        shift = sum(access.strides[dim] * position for dim, position in start.items())
        return restrided(access, [0 if move is None else access.strides[move[0]] * move[1] for move in moves], shift)

    return with_accesses(expression, change)


def broadcast(view: View, shape: Shape) -> View:
    """A view, expanded to `shape`. Leading dims of size 1 may be dropped."""
    extra = max(0, len(view.shape) - len(shape))
    wanted = (*[1] * extra, *shape)
    if any(size not in (1, other) for size, other in zip(reversed(view.shape), reversed(wanted), strict=False)):
        raise Unsupported
    strides = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return View(view.buffer, shape, tuple(([0] * len(shape) + strides)[len(strides) :]), view.offset)


def new_block(like: Buffer | View) -> Block:
    return Block(like.dtype, math.prod(like.shape))


class Values:
    """The buffers that one list of steps can read, and the statements that it has been lowered to so far."""

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[View], outer: "Values | None" = None, repeats: bool = False
    ) -> None:
        #: The values around a loop's body or a case, and whether it may run more than once.
        self.outer, self.repeats = outer, repeats
        self.statements: list[Statement] = []
        #: For each buffer, each distinct view of it that a step reads, with that step. An output has `None`.
        self.uses: dict[Buffer, list[tuple[Step | None, View]]] = collections.defaultdict(list)
        for step, views in [*[(step, list(dict.fromkeys(step.reads()))) for step in steps], (None, outputs)]:
            for view in views:
                self.uses[view.buffer].append((step, view))
        self._values: dict[Buffer, _Value] = {}
        self._begun: set[Step] = set()
        self._origin = Origin()
        #: The buffers whose expressions read each block, and the views that `release` has copied.
        self._readers: dict[Block, list[Buffer]] = collections.defaultdict(list)
        self._copied_views: dict[View, Access] = {}
        #: The factors of products that have been copied into another layout.
        self.turned: dict[tuple[Shape, Access], Access] = {}

    def begin(self, step: Step) -> None:
        """Note the step that is being lowered."""
        self._begun.add(step)
        self._origin = step.origin

    def failure(self, error: type[Exception], problem: str) -> Failure:
        """What a check in the present step raises."""
        return Failure(error, problem, self._origin)

    def _find(self, buffer: Buffer) -> _Value:
        return self._values[buffer] if buffer in self._values or self.outer is None else self.outer._find(buffer)

    def home_of(self, buffer: Buffer) -> "Values":
        return self._find(buffer).home

    def is_fixed_in_loop(self, buffer: Buffer) -> bool:
        """Whether a buffer was filled outside a loop that these steps are in."""
        if self.outer is None or buffer in self._values:
            return False
        return self.repeats or self.outer.is_fixed_in_loop(buffer)

    def _bind(self, buffer: Buffer, expression: Expression) -> None:
        self._values[buffer] = _Value(expression, self)
        for block in blocks_of(accesses_in(expression)):
            self._readers[block].append(buffer)

    def define(self, buffer: Buffer, expression: Expression) -> None:
        """Give a buffer its value, as an expression for its shape."""
        if isinstance(expression, Apply) and expression.operation.cost > 2 and not can_fail(expression):
            expression = self._without_repeats(buffer.shape, expression)
        is_serial = isinstance(expression, Apply) and expression.operation.is_serial and bool(accesses_in(expression))
        if is_serial and isinstance(expression, Apply):
            arguments = [self.computed(buffer.shape, x) if cost_of(x) > 16 else x for x in expression.arguments]
            expression = expression._replace(arguments=tuple(arguments))
        self._bind(buffer, expression)
        is_long = len(parts_of(expression)) > _LONGEST_EXPRESSION
        if is_serial or is_long or can_fail(expression) or (len(self.uses[buffer]) != 1 and not _is_free(expression)):
            self.in_memory(buffer)

    def _without_repeats(self, shape: Shape, value: Expression) -> Expression:
        """A value that is the same along some dims, as a function of an expanded tensor is, computed only once."""
        accesses = accesses_in(value)
        needed = tuple([size if any(x.strides[dim] for x in accesses) else 1 for dim, size in enumerate(shape)])
        if not accesses or math.prod(shape) < 2 * math.prod(needed) or 0 in shape:
            return value
        stored = self.computed(needed, value)
        return restrided(stored, [stride * (size > 1) for stride, size in zip(stored.strides, needed, strict=True)])

    def allocate(self, buffer: Buffer) -> Access:
        """Give a buffer new memory in its own layout, which the caller fills."""
        self._bind(buffer, access := Access(new_block(buffer), buffer.strides))
        return access

    def in_memory(self, buffer: Buffer) -> Access:
        """Where a buffer lies in its own layout."""
        value = self._find(buffer)
        access = as_load(value.expression)
        if access is None or not _same_layout(buffer.shape, access.strides, buffer.strides):
            value.home.store(buffer.shape, access := value.home.allocate(buffer), value.expression)
        return access

    def read(self, view: View, shape: Shape | None = None) -> Expression:
        """The expression for a view, broadcast to `shape`."""
        if view in self._copied_views:
            copy = self._copied_views[view]
            return restrided(
                copy,
                broadcast(
                    View(view.buffer, view.shape, copy.strides, 0), view.shape if shape is None else shape
                ).strides,
            )
        view = view if shape is None else broadcast(view, shape)
        value = self._find(view.buffer)
        is_repeated = value.home is not self or math.prod(view.shape) > math.prod(view.buffer.shape)
        if not is_repeated or _is_free(value.expression):
            if (expression := _through(value.expression, view)) is not None:
                return expression
        return self._stored(view)

    def _stored(self, view: View) -> Access:
        return restrided(self.in_memory(view.buffer), broadcast(view, view.shape).strides, view.offset)

    def load(self, view: View) -> Access:
        """A view as memory, in whatever layout it has."""
        return as_load(self.read(view)) or self._stored(view)

    def release(self, view: View) -> None:
        """Copy now the small parts of a view's memory that later steps read, so that it can be updated in place."""
        source = as_load(self._find(view.buffer).expression)
        if source is None or source.block is None:
            return
        for buffer in dict.fromkeys(self._readers.pop(source.block, ())):
            later = {view for step, view in self.uses[buffer] if step not in self._begun} - self._copied_views.keys()
            is_reader = source.block in blocks_of(accesses_in(self._values[buffer].expression))
            if is_reader and 4 * sum(math.prod(each.shape) for each in later) <= source.block.size:
                for _, each in self.uses[buffer]:
                    if each in later and each not in self._copied_views:
                        self._copied_views[each] = self.computed(each.shape, self.read(each))

    def computed(self, shape: Shape, value: Expression) -> Access:
        """An expression, stored in new, contiguous memory."""
        self.store(shape, target := Block(value.dtype, math.prod(shape)).laid_out(shape), value)
        return target

    def store(
        self, shape: Shape, target: Access, value: Expression, *, updates: bool = False, collides: bool = False
    ) -> None:
        """Append the statement `target = value`."""
        if 0 in shape:
            return
        if (load := as_load(value)) and load.block and target.block and not (updates or load.counters):
            is_whole = load.block.size == target.block.size == math.prod(shape) and is_dense(shape, load.strides)
            if is_whole and _same_layout(shape, load.strides, target.strides):
                self.statements.append(Copy(load.block, target.block))
                return
        self.statements.append(Kernel(shape, [Store(target, value)], None, updates or collides, collides))

    def reduce(self, kind: Reduction, shape: Shape, value: Expression, dims: Sequence[int]) -> Expression:
        """The expression, for the dims that remain, of a reduction over `dims` by a kernel. No dim may be empty."""
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        sizes = tuple([shape[dim] for dim in kept])
        result = Block(value.dtype, math.prod(sizes)).laid_out(sizes)
        target = restrided(result, [result.strides[kept.index(d)] if d in kept else 0 for d in range(len(shape))])
        self.statements.append(Kernel(shape, [Store(target, value)], kind))
        return result
