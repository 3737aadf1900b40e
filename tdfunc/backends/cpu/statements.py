"""The lower form of a graph: expressions for one element, and statements that store them in memory.

An expression belongs to a shape. Each `Access` in it has one stride for each dim of that shape. All of this is data,
which only `source` turns into C++.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch

from tdfunc.graph.printer import describe_step
from tdfunc.graph.steps import Call, Origin, contiguous_strides
from tdfunc.typing import Shape


@dataclasses.dataclass(eq=False)
class Block:
    """Memory for `size` elements."""

    dtype: torch.dtype
    size: int
    #: Whether only one kernel uses it, so that it needs no memory.
    is_local: bool = False
    #: Whether its booleans are stored as int32.
    is_wide: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * (4 if self.is_wide else self.dtype.itemsize)

    def laid_out(self, shape: Shape) -> "Access":
        """This block as a contiguous tensor."""
        return Access(self, contiguous_strides(shape))


@dataclasses.dataclass(eq=False)
class Counter:
    """A number below `count` that an address may depend on: the step of a loop, or the first member of a share."""

    count: int


class Lookup(NamedTuple):
    """A part of an address that is data: `position * stride`. The position is sure to be below `size`."""

    position: "Expression"
    size: int
    stride: int


class Access(NamedTuple):
    """An element of a block. Without a block, it is the address itself, as an int64."""

    block: Block | None
    strides: Shape
    offset: int = 0
    lookups: tuple[Lookup, ...] = ()
    #: The stride of each counter.
    counters: tuple[tuple[Counter, int], ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64 if self.block is None else self.block.dtype


class Constant(NamedTuple):
    """A Python number, converted to `dtype`."""

    value: float
    dtype: torch.dtype


class Operation(NamedTuple):
    """A function of single numbers."""

    name: str
    #: A C++ expression, in which `{0}`, `{1}` and so on are the arguments. It may pass `{report}` to a check.
    code: str
    #: About how many instructions it takes.
    cost: int = 1
    #: C++ that `code` needs, beyond scalars.h.
    definitions: str = ""
    #: Whether no compiler vectorizes it. It is then kept apart from work that can be vectorized.
    is_serial: bool = False


class Failure(NamedTuple):
    """What to raise when a check of values fails."""

    error: type[Exception]
    problem: str
    origin: Origin


class Apply(NamedTuple):
    """The value of an operation, converted to `dtype`."""

    operation: Operation
    dtype: torch.dtype
    arguments: tuple["Expression", ...]
    #: For an operation that checks its arguments.
    failure: Failure | None = None


Expression: TypeAlias = Access | Constant | Apply


def parts_of(expression: Expression) -> list[Expression]:
    """An expression and all that are inside it."""
    parts = [expression]
    for part in parts:
        if isinstance(part, Apply):
            parts += part.arguments
        elif isinstance(part, Access) and part.lookups:
            parts += [each.position for each in part.lookups]
    return parts


def accesses_in(expression: Expression) -> list[Access]:
    return [part for part in parts_of(expression) if isinstance(part, Access)]


def cost_of(expression: Expression) -> int:
    """About how many instructions an element takes."""
    return sum(
        part.operation.cost if isinstance(part, Apply) else isinstance(part, Access) for part in parts_of(expression)
    )


def can_fail(expression: Expression) -> bool:
    return any(isinstance(part, Apply) and part.failure is not None for part in parts_of(expression))


def with_accesses(expression: Expression, change: Callable[[Access], Access]) -> Expression:
    """An expression with each of its accesses changed."""
    if isinstance(expression, Apply):
        arguments = tuple([with_accesses(x, change) for x in expression.arguments])
        return Apply(expression.operation, expression.dtype, arguments, expression.failure)
    return expression if isinstance(expression, Constant) else changed_access(expression, change)


def changed_access(access: Access, change: Callable[[Access], Access]) -> Access:
    """`with_accesses` for an access."""
    if access.lookups:
        lookups = [each._replace(position=with_accesses(each.position, change)) for each in access.lookups]
        access = access._replace(lookups=tuple(lookups))
    return change(access)


def restrided(access: Access, strides: Sequence[int], shift: int = 0) -> Access:
    return Access(access.block, tuple(strides), access.offset + shift, access.lookups, access.counters)


def picking_dims(dims: Sequence[int | None]) -> Callable[[Access], Access]:
    """The change for a shape whose dim `i` is the old `dims[i]`. Values are constant along each dim that is `None`."""
    return lambda access: restrided(access, [0 if dim is None else access.strides[dim] for dim in dims])


def with_dims(expression: Expression, dims: Sequence[int | None]) -> Expression:
    return with_accesses(expression, picking_dims(dims))


def as_load(expression: Expression) -> Access | None:
    """The expression, if it only reads memory at fixed strides."""
    is_load = isinstance(expression, Access) and expression.block is not None and not expression.lookups
    return expression if is_load else None  # type: ignore[return-value]


def blocks_of(accesses: Sequence[Access | None]) -> list[Block]:
    return [access.block for access in accesses if access is not None and access.block is not None]


class Store(NamedTuple):
    target: Access
    value: Expression


#: A `"dot"` is a sum of products, which may be rounded as in a matrix product. `"any_member"` is a maximum, for which a
#: share of the members may look at itself alone.
Reduction: TypeAlias = Literal["sum", "dot", "prod", "max", "min", "any_member"]


@dataclasses.dataclass(eq=False)
class Kernel:
    """One loop nest over `shape`, which makes these stores for each element, in order."""

    shape: Shape
    stores: list[Store]
    #: How its one store reduces over the dims in which its target has stride 0.
    reduction: Reduction | None = None
    #: Whether its target keeps values that an earlier statement has stored.
    updates: bool = False
    #: Whether several elements may go to one place, so that they must do so one after another.
    collides: bool = False

    def __post_init__(self) -> None:
        self.targets = [store.target for store in self.stores]
        self.loads = [access for store in self.stores for access in accesses_in(store.value)]
        self.loads += [access for target in self.targets if target.lookups for access in accesses_in(target)[1:]]

    def changed(self, change: Callable[[Access], Access], shape: Shape | None = None) -> "Kernel":
        stores = [Store(changed_access(target, change), with_accesses(value, change)) for target, value in self.stores]
        return Kernel(self.shape if shape is None else shape, stores, self.reduction, self.updates, self.collides)

    def parts(self) -> list[Expression]:
        return [part for store in self.stores for side in store for part in parts_of(side)]


@dataclasses.dataclass(eq=False)
class Routine:
    """A function of routines.h, called for each element of a batch with a matrix of each of `targets` and `loads`.

    `shape` has the batch dims, and then two dims for each of those matrices, along which no other has a stride.
    """

    name: str
    options: tuple[int, ...]
    shape: Shape
    targets: list[Access]
    loads: list[Access]
    #: About how many cycles one call takes.
    cost: int

    @property
    def batch_ndim(self) -> int:
        return len(self.shape) - 2 * (len(self.targets) + len(self.loads))

    def changed(self, change: Callable[[Access], Access], shape: Shape | None = None) -> "Routine":
        targets, loads = list(map(change, self.targets)), list(map(change, self.loads))
        return Routine(self.name, self.options, self.shape if shape is None else shape, targets, loads, self.cost)


@dataclasses.dataclass(eq=False)
class TorchCall:
    """A step that Python runs. Its accesses are where the buffer of each result, and of each view it reads, starts."""

    step: Call
    targets: list[Access]
    loads: list[Access]

    def changed(self, change: Callable[[Access], Access]) -> "TorchCall":
        return TorchCall(self.step, list(map(change, self.targets)), list(map(change, self.loads)))


@dataclasses.dataclass(eq=False)
class Copy:
    """All of one block into another. `memory.without_copies` makes the two one, or this a kernel."""

    source: Block
    target: Block

    def __post_init__(self) -> None:
        self.loads, self.targets = [Access(self.source, (1,))], [Access(self.target, (1,))]


@dataclasses.dataclass(eq=False)
class Repeat:
    """A loop over `counter`, whose body fills `stacks` row by row."""

    body: list["Statement"]
    counter: Counter
    #: `None` if only `condition` ends it.
    length: int | None
    reverse: bool
    stacks: list[Block]
    #: A boolean that is tested before each step.
    condition: Access | None
    #: A number that takes the place of `length`.
    limit: Access | None

    @property
    def bodies(self) -> list[list["Statement"]]:
        return [self.body]

    @property
    def loads(self) -> list[Access]:
        return [access for access in (self.condition, self.limit) if access is not None]

    def changed(self, change: Callable[[Access], Access], bodies: list[list["Statement"]]) -> "Repeat":
        stacks = blocks_of([change(Access(block, ())) for block in self.stacks])
        condition, limit = [None if each is None else change(each) for each in (self.condition, self.limit)]
        return Repeat(bodies[0], self.counter, self.length, self.reverse, stacks, condition, limit)


@dataclasses.dataclass(eq=False)
class Choose:
    """Runs the one of `bodies` that `index` picks."""

    index: Access
    bodies: list[list["Statement"]]

    @property
    def loads(self) -> list[Access]:
        return [self.index]

    def changed(self, change: Callable[[Access], Access], bodies: list[list["Statement"]]) -> "Choose":
        return Choose(change(self.index), bodies)


@dataclasses.dataclass(eq=False)
class Shares:
    """Runs a body for each share of `size` members, on up to `threads` threads. `counter` is a share's first member.

    A second body is for a last share that is smaller. Each thread has its own memory for the `private` blocks.
    """

    bodies: list[list["Statement"]]
    counter: Counter
    size: int
    threads: int
    private: set[Block]

    @property
    def loads(self) -> list[Access]:
        return []


@dataclasses.dataclass(eq=False)
class InFirstShare:
    """What all shares would do alike, and only one may."""

    bodies: list[list["Statement"]]
    counter: Counter

    @property
    def loads(self) -> list[Access]:
        return []


@dataclasses.dataclass(eq=False)
class Raise:
    """Ends the program, since a share has met a failure whose message must be made from all members."""

    targets: list[Access] = dataclasses.field(default_factory=list)
    loads: list[Access] = dataclasses.field(default_factory=list)


Leaf: TypeAlias = Kernel | Routine | TorchCall | Copy | Raise
Nest: TypeAlias = Repeat | Choose | Shares | InFirstShare
Statement: TypeAlias = Leaf | Nest


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """These statements and all that are inside them, in order."""
    for statement in statements:
        yield statement
        if isinstance(statement, Nest):
            for body in statement.bodies:
                yield from walk(body)


def read_by(statement: Statement) -> set[Block]:
    return {access.block for each in walk([statement]) for access in each.loads if access.block is not None}


def written_by(statement: Statement) -> set[Block]:
    return {block for each in walk([statement]) if isinstance(each, Leaf) for block in blocks_of(each.targets)}


def work_of(statement: Statement) -> int:
    """About how many instructions a statement takes without vectors, not counting the statements inside it."""
    if isinstance(statement, Routine):
        return 4 * statement.cost * math.prod(statement.shape[: statement.batch_ndim])
    if not isinstance(statement, Kernel):
        return 0
    if statement.reduction == "dot":
        return math.prod(statement.shape)
    return sum(cost_of(target) + cost_of(value) for target, value in statement.stores) * math.prod(statement.shape)


def in_fewest_dims(kernel: Kernel, order: Sequence[int]) -> Kernel:
    """A kernel with its dims in this order. Those of size 1 are dropped, and neighbours merged where they can be."""
    shape, strides = kernel.shape, {access.strides for access in kernel.targets + kernel.loads}
    sizes: dict[int, int] = {}
    for dim in order:
        if shape[dim] != 1:
            outer = next(reversed(sizes), None)
            is_merged = outer is not None and all(each[outer] == each[dim] * shape[dim] for each in strides)
            sizes[dim] = shape[dim] * (sizes.popitem()[1] if is_merged else 1)
    if list(sizes) == list(range(len(shape))):
        return kernel
    return kernel.changed(picking_dims(list(sizes)), tuple(sizes.values()))


class Lowered(NamedTuple):
    """A graph as statements. Its inputs and outputs are contiguous."""

    inputs: list[Block]
    statements: list[Statement]
    outputs: list[Block]

    def __str__(self) -> str:
        text = _Text()
        head = f"lowered({', '.join(map(text.name, self.inputs))}):"
        return "\n".join([head, *text.body(self.statements), f"  return {', '.join(map(text.name, self.outputs))}"])


class _Text:
    """The text form. Blocks are `b0`, `b1` and so on, counters `n0`, and the dims of a kernel `i0`."""

    def __init__(self) -> None:
        self._blocks: dict[Block | Counter, str] = {}
        self._counters: dict[Block | Counter, str] = {}

    def name(self, thing: Block | Counter) -> str:
        letter, names = ("b", self._blocks) if isinstance(thing, Block) else ("n", self._counters)
        return names.setdefault(thing, f"{letter}{len(names)}")

    def value(self, x: Expression) -> str:
        if isinstance(x, Constant):
            return repr(x.value)
        if isinstance(x, Apply):
            return f"{x.operation.name}({', '.join(map(self.value, x.arguments))})"
        terms = [(self.name(counter), stride) for counter, stride in x.counters]
        terms += [(f"i{dim}", stride) for dim, stride in enumerate(x.strides)]
        terms += [(self.value(each.position), each.stride) for each in x.lookups]
        words = [name if stride == 1 else f"{stride} {name}" for name, stride in terms if stride]
        address = " + ".join(words + [str(x.offset)] * bool(x.offset or not words))
        return f"({address})" if x.block is None else f"{self.name(x.block)}[{address}]"

    def _values(self, values: Sequence[Expression]) -> str:
        return ", ".join(map(self.value, values))

    def body(self, statements: Sequence[Statement]) -> list[str]:
        return [f"  {line}" for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Kernel(shape, stores, reduction):
                lines = [f"  {self.value(target)} {reduction or ''}= {self.value(value)}" for target, value in stores]
                return [f"for {list(shape)}:", *lines]
            case Routine(name, _, shape, targets, loads):
                return [f"for {list(shape)}:", f"  {self._values(targets)} = {name}({self._values(loads)})"]
            case TorchCall(step, targets, loads):
                return [f"{self._values(targets) or '_'} = python({self._values(loads)})  # {describe_step(step)}"]
            case Copy(source, target):
                return [f"{self.name(target)} = {self.name(source)}"]
            case Raise():
                return ["raise"]
            case Repeat(body, counter, length, reverse, _, condition, limit):
                head = f"repeat {self.name(counter)} below {length if limit is None else self.value(limit)}"
                head += ", in reverse" * reverse + ("" if condition is None else f", while {self.value(condition)}")
                return [f"{head}:", *self.body(body)]
            case Choose(index, bodies):
                heads = [f"if {self.value(index)} is {number}:" for number in range(len(bodies))]
            case Shares(bodies, counter, size, threads):
                heads = [f"for each {size} of {counter.count} members from {self.name(counter)}, on {threads} threads:"]
                heads.append("for the rest:")
            case InFirstShare(bodies, counter):
                heads = [f"if {self.name(counter)} is 0:"]
        return [line for head, body in zip(heads, bodies, strict=False) for line in [head, *self.body(body)]]
