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
    Block,
    Copy,
    Expression,
    Kernel,
    Statement,
    Store,
    accesses,
    can_fail,
    is_load,
    parts_of_expression,
    restride,
)
from tdfunc.graph.steps import Buffer, Step, View, is_dense
from tdfunc.typing import Shape

#: A longer expression is stored, which keeps each loop body short enough for the C++ compiler.
_LONGEST_EXPRESSION = 48


@dataclasses.dataclass
class _Value:
    expression: Expression
    #: Where a statement that stores it goes, which is outside a loop if the buffer was filled there.
    home: "Values"


def _is_free(expression: Expression) -> bool:
    """Whether computing an expression again is no worse than reading its result."""
    if isinstance(expression, Access):
        return not expression.lookups
    return all(not accesses(x) for x in expression.arguments)


def same_layout(shape: Shape, strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def _through(expression: Expression, view: View) -> Expression | None:
    """The expression of a buffer as one for a view of it, or `None` if no strides can say that."""
    buffer, inner = view.buffer, accesses(expression)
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
        if count > 1 and stride and 0 not in view.shape:
            dim = next((dim for dim, size in runs if stride < buffer.strides[dim] * size), -1)
            if dim < 0 or stride % buffer.strides[dim]:
                return None
            move = dim, stride // buffer.strides[dim]
            reach[dim] += move[1] * (count - 1)
        moves.append(move)
    if any(reach[dim] >= size for dim, size in runs):
        return None

    def change(strides: Shape) -> tuple[list[int], int]:
        shift = sum(strides[dim] * position for dim, position in start.items())
        return [0 if move is None else strides[move[0]] * move[1] for move in moves], shift

    return restride(expression, change)


def broadcast(view: View, shape: Shape) -> View:
    """A view, expanded to `shape`."""
    strides = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return View(view.buffer, shape, tuple(([0] * len(shape) + strides)[len(strides) :]), view.offset)


class Values:
    """The buffers that one list of steps can read, and the statements that it has been lowered to so far."""

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[View], outer: "Values | None" = None, repeats: bool = False
    ) -> None:
        #: The values around a loop's body, and whether that body may run more than once.
        self.outer, self.repeats = outer, repeats
        self.statements: list[Statement] = []
        #: The line of the step that is being lowered.
        self.origin = ""
        #: For each buffer, each distinct view of it that a step reads, with that step. An output has `None`.
        self.uses: dict[Buffer, list[tuple[Step | None, View]]] = collections.defaultdict(list)
        for step, views in [*[(step, step.reads()) for step in steps], (None, outputs)]:
            for view in dict.fromkeys(views):
                self.uses[view.buffer].append((step, view))
        self._values: dict[Buffer, _Value] = {}

    def _find(self, buffer: Buffer) -> _Value:
        return self._values[buffer] if buffer in self._values or self.outer is None else self.outer._find(buffer)

    def home_of(self, buffer: Buffer) -> "Values":
        return self._find(buffer).home

    def define(self, buffer: Buffer, expression: Expression) -> None:
        """Give a buffer its value, as an expression for its shape."""
        self._values[buffer] = _Value(expression, self)
        is_long = sum(1 for _ in parts_of_expression(expression)) > _LONGEST_EXPRESSION
        if is_long or can_fail(expression) or (len(self.uses[buffer]) != 1 and not _is_free(expression)):
            self.in_memory(buffer)

    def allocate(self, buffer: Buffer) -> Access:
        """Give a buffer new memory in its own layout, which the caller fills."""
        access = Access(Block(buffer.dtype, math.prod(buffer.shape)), buffer.strides)
        self._values[buffer] = _Value(access, self)
        return access

    def in_memory(self, buffer: Buffer) -> tuple[Block, int]:
        """The block in which a buffer lies in its own layout, and where it starts there."""
        value = self._find(buffer)
        old = value.expression
        if not (isinstance(old, Access) and is_load(old) and same_layout(buffer.shape, old.strides, buffer.strides)):
            value.expression = Access(Block(buffer.dtype, math.prod(buffer.shape)), buffer.strides)
            value.home.store(buffer.shape, value.expression, old)
        assert isinstance(value.expression, Access) and value.expression.block is not None
        return value.expression.block, value.expression.offset

    def read(self, view: View, shape: Shape | None = None) -> Expression:
        """The expression for a view, broadcast to `shape`."""
        view = view if shape is None else broadcast(view, shape)
        value = self._find(view.buffer)
        is_repeated = value.home is not self or math.prod(view.shape) > math.prod(view.buffer.shape)
        if _is_free(value.expression) or not is_repeated:
            if (expression := _through(value.expression, view)) is not None:
                return expression
        return self._stored(view)

    def _stored(self, view: View) -> Access:
        block, start = self.in_memory(view.buffer)
        return Access(block, broadcast(view, view.shape).strides, start + view.offset)

    def load(self, view: View) -> Access:
        """A view as memory, in whatever layout it has."""
        expression = self.read(view)
        return expression if isinstance(expression, Access) and is_load(expression) else self._stored(view)

    def store(self, shape: Shape, target: Access, value: Expression, *, updates: bool = False) -> None:
        """Append the statement `target = value`."""
        if 0 in shape:
            return
        if isinstance(value, Access) and is_load(value) and not updates and not target.lookups:
            assert value.block is not None and target.block is not None
            is_whole = value.block.size == target.block.size == math.prod(shape) and is_dense(shape, value.strides)
            if is_whole and same_layout(shape, value.strides, target.strides):
                self.statements.append(Copy(value.block, target.block))
                return
        self.statements.append(Kernel(shape, [Store(target, value)], self.origin, updates=updates))
