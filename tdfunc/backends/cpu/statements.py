"""What a graph is lowered to: expressions for one element, and statements that store them in memory.

An expression belongs to a shape. Each `Access` in it has one stride for each dim of that shape.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch

from tdfunc.graph.steps import Call, contiguous_strides
from tdfunc.typing import Shape


@dataclasses.dataclass(eq=False)
class Block:
    """Memory for `size` elements."""

    dtype: torch.dtype
    size: int
    #: Another block that has turned out to be the same memory.
    same_as: "Block | None" = None
    #: Whether one kernel both writes and reads it, and no other, so that it needs no memory.
    is_local: bool = False

    @property
    def root(self) -> "Block":
        return self if self.same_as is None else self.same_as.root

    def laid_out(self, shape: Shape) -> "Access":
        """This block as a contiguous tensor."""
        return Access(self, contiguous_strides(shape))


class Lookup(NamedTuple):
    """A part of an address that is data: `index * stride`, where `index` must be within `size`."""

    position: "Expression"
    size: int
    stride: int
    #: Whether a negative index counts from the end.
    wraps: bool


@dataclasses.dataclass(frozen=True)
class Access:
    """An element of a block. Without a block, it is the element's own position, as an int64."""

    block: Block | None
    strides: Shape
    offset: int = 0
    lookups: tuple[Lookup, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64 if self.block is None else self.block.dtype


@dataclasses.dataclass(frozen=True)
class Formula:
    """C++ code in which `{0}`, `{1}` and so on are the arguments. Its value is converted to `dtype`."""

    code: str
    dtype: torch.dtype
    arguments: tuple["Expression", ...] = ()


Expression: TypeAlias = Access | Formula


def parts_of_expression(expression: Expression) -> Iterator[Expression]:
    """An expression and all that are inside it."""
    yield expression
    inner = expression.arguments if isinstance(expression, Formula) else [each.position for each in expression.lookups]
    for part in inner:
        yield from parts_of_expression(part)


def accesses(expression: Expression) -> list[Access]:
    return [part for part in parts_of_expression(expression) if isinstance(part, Access)]


def can_fail(expression: Expression) -> bool:
    """Whether an expression checks an index or a divisor. Such a one gets its own kernel, which knows its line."""
    parts = parts_of_expression(expression)
    return any(part.lookups if isinstance(part, Access) else "failed" in part.code for part in parts)


def restride(expression: Expression, change: Callable[[Shape], tuple[Sequence[int], int]]) -> Expression:
    """An expression for another shape. `change` gives each access its new strides, and a shift of its offset."""
    if isinstance(expression, Formula):
        return Formula(expression.code, expression.dtype, tuple([restride(x, change) for x in expression.arguments]))
    strides, shift = change(expression.strides)
    lookups = tuple([each._replace(position=restride(each.position, change)) for each in expression.lookups])
    return Access(expression.block, tuple(strides), expression.offset + shift, lookups)


def with_dims(expression: Expression, dims: Sequence[int | None]) -> Expression:
    """An expression for a shape whose dim `i` is the old `dims[i]`. It is constant along each dim that is `None`."""
    return restride(expression, lambda strides: ([0 if dim is None else strides[dim] for dim in dims], 0))


def is_load(expression: Expression) -> bool:
    """Whether an expression only reads memory at fixed strides."""
    return isinstance(expression, Access) and expression.block is not None and not expression.lookups


class Store(NamedTuple):
    target: Access
    value: Expression


@dataclasses.dataclass(eq=False)
class Kernel:
    """One loop nest over `shape`, which makes these stores for each element, in order."""

    shape: Shape
    stores: list[Store]
    #: The user's line, for an error.
    origin: str = ""
    #: With `"sum"`, `"prod"`, `"max"` or `"min"`, its one store reduces over the dims in which its target has stride 0.
    reduction: str | None = None
    #: Whether it changes a block that an earlier statement has filled.
    updates: bool = False

    def expressions(self) -> list[Expression]:
        return [x for store in self.stores for x in (store.value, *[each.position for each in store.target.lookups])]

    def reads(self) -> list[Block]:
        found = [access.block for x in self.expressions() for access in accesses(x) if access.block is not None]
        return found + self.writes() * self.updates

    def writes(self) -> list[Block]:
        return [store.target.block for store in self.stores if store.target.block is not None]


@dataclasses.dataclass(eq=False)
class Copy:
    """All of one block into another. Often the two can be one instead."""

    source: Block
    target: Block

    def reads(self) -> list[Block]:
        return [self.source]

    def writes(self) -> list[Block]:
        return [self.target]


@dataclasses.dataclass(eq=False)
class Product:
    """A batch of matrix products, with a contiguous result. `sizes` are the batch, rows, columns and depth."""

    sizes: tuple[int, int, int, int]
    left: Access
    right: Access
    target: Block

    def reads(self) -> list[Block]:
        return [access.block for access in (self.left, self.right) if access.block is not None]

    def writes(self) -> list[Block]:
        return [self.target]


@dataclasses.dataclass(eq=False)
class TorchCall:
    """A step that torch runs. `inputs` has the block under each view that it reads, and where the buffer starts."""

    step: Call
    inputs: list[tuple[Block, int]]
    results: list[Block]

    def reads(self) -> list[Block]:
        return [block for block, _ in self.inputs]

    def writes(self) -> list[Block]:
        return self.results


class Window(NamedTuple):
    """In step `i` of a loop, `block` is the memory at `offset + i * stride` in `whole`."""

    block: Block
    whole: Block
    offset: int
    stride: int


@dataclasses.dataclass(eq=False)
class Repeat:
    """A loop. After each step, the two blocks of each carry change places, so the first always holds the value."""

    body: list["Statement"]
    #: `None` to go on while `condition` holds.
    length: int | None
    reverse: bool
    carries: list[tuple[Block, Block]]
    rows: list[Window]
    stacks: list[Window]
    #: A boolean that is tested before each step.
    condition: Access | None
    limit: Access | None

    @property
    def swapped(self) -> list[tuple[Block, Block]]:
        """The carries that have two blocks. The others are unchanged, or are updated in place."""
        return [(current, following) for current, following in self.carries if following.root is not current.root]

    def reads(self) -> list[Block]:
        own = [row.whole for row in self.rows] + [current for current, _ in self.carries]
        own += [each.block for each in (self.condition, self.limit) if each is not None and each.block]
        return own + [block for statement in self.body for block in statement.reads()]

    def writes(self) -> list[Block]:
        return [stack.whole for stack in self.stacks] + [block for pair in self.carries for block in pair]


@dataclasses.dataclass(eq=False)
class Choose:
    """Runs the case that `index` picks. Each fills `results`."""

    index: Access
    cases: list[list["Statement"]]
    results: list[Block]

    def reads(self) -> list[Block]:
        own = [self.index.block] if self.index.block else []
        return own + [block for case in self.cases for statement in case for block in statement.reads()]

    def writes(self) -> list[Block]:
        return self.results


Statement: TypeAlias = Kernel | Copy | Product | TorchCall | Repeat | Choose
