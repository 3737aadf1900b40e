"""Writing a lowered graph as C++: a function for each distinct kernel, and one, `run`, that calls them."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from tdfunc.backends.cpu.building import header
from tdfunc.backends.cpu.members import WORTH_THREADS
from tdfunc.backends.cpu.passes import ALIGNMENT, place
from tdfunc.backends.cpu.pointwise import C_TYPES
from tdfunc.backends.cpu.rules import LANES
from tdfunc.backends.cpu.statements import (
    Access,
    Apply,
    Block,
    Choose,
    Constant,
    Counter,
    Expression,
    Failure,
    InFirstShare,
    Kernel,
    Lowered,
    Raise,
    Repeat,
    Routine,
    Shares,
    Statement,
    Store,
    TorchCall,
    as_load,
    blocks_of,
    in_fewest_dims,
    picking_dims,
    walk,
    work_of,
)
from tdfunc.typing import Shape

#: A sum that adds more terms than this one after another keeps track of what rounding takes away.
_LONG_SUM = 64
#: An operation of this cost, such as a hash, mostly waits for its own earlier steps.
_LONG_CHAIN = 60
#: How many columns a transposing loop takes at a time, so that the rows that it jumps between stay in the cache.
_TILE = 16
#: For each reduction, the struct of scalars.h that combines two numbers.
_REDUCTIONS = {"sum": "Sum", "dot": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "any_member": "Max"}
_HEADERS = ("scalars.h", "product.h", "routines.h", "runtime.h")
#: Gives the lines for one strip of a row, from the C++ for its length.
_Strip: TypeAlias = Callable[[str], list[str]]


def _value_type(dtype: torch.dtype) -> str:
    return C_TYPES.get(dtype, f"td::Bytes<{dtype.itemsize}>")


def _memory_type(block: Block | None) -> str:
    """The C++ type of a block's elements."""
    assert block is not None
    return "int32_t" if block.is_wide else "uint8_t" if block.dtype == torch.bool else _value_type(block.dtype)


def _constant(value: float, dtype: torch.dtype) -> str:
    if not isinstance(value, float):
        return f"{'uint64_t' if value >= 2**63 else 'int64_t'}({int(value) % 2**64}ull)"
    if math.isfinite(value):
        return value.hex() if dtype.is_floating_point or dtype == torch.bool else _constant(int(value), dtype)
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"


def _sum(terms: Sequence[tuple[str, int]], offset: int = 0) -> str:
    words = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor]
    return " + ".join([*words, str(offset)] if offset or not words else words)


def _loops(shape: Shape, dims: Sequence[int], lines: list[str]) -> list[str]:
    return [f"for (int64_t i{dim} = 0; i{dim} < {shape[dim]}; i{dim}++) {{" for dim in dims] + lines + ["}"] * len(dims)


def _whole_vector(size: int) -> int:
    """The most elements of a row that fill a vector, which may be a narrow one."""
    return min(LANES, 1 << size.bit_length() - 1)


def _vectors_at_once(kernel: Kernel, size: int) -> int:
    """How many vectors a round of a loop takes. A processor cannot overlap rounds that are one long chain of steps."""
    costs = [
        part.operation.cost for part in set(kernel.parts()) if isinstance(part, Apply) and not part.operation.is_serial
    ]
    if max(costs, default=0) < _LONG_CHAIN or sum(costs) > 8 * _LONG_CHAIN:
        return 1
    return next(
        count for count in (4, 2, 1) if count == 1 or (count * LANES <= size and -size % (count * LANES) < size / 3)
    )


def _merit(kernel: Kernel, dim: int) -> float:
    """How good a dim is to vectorize."""
    strides = [abs(access.strides[dim]) for access in kernel.targets + kernel.loads if access.block is not None]
    size, time = kernel.shape[dim], len(strides) + 6 * sum(stride > 1 for stride in strides)
    if _vectors_at_once(kernel, 4 * LANES) == 1:
        return min(size, 16) / time
    return min(size, LANES) / (time + _LONG_CHAIN / math.sqrt(_vectors_at_once(kernel, size)))


def _loop_nest(kernel: Kernel) -> Kernel:
    """The same kernel with as few dims as can be, and last the one that is best to vectorize."""
    dims = list(range(len(kernel.shape)))
    if kernel.reduction:  # follow the layout of the operand that varies most
        strides = [access.strides for access in kernel.loads or kernel.targets]
        main = max(strides, key=lambda each: math.prod([kernel.shape[d] for d in dims if each[d]]))
        dims.sort(key=lambda dim: -abs(main[dim]) or -math.inf)
    kernel = in_fewest_dims(kernel, dims)
    if not kernel.shape:
        return kernel.changed(picking_dims([None]), (1,))
    dims = list(range(len(kernel.shape)))
    best = max(reversed(dims), key=lambda dim: _merit(kernel, dim))
    if kernel.collides or best == dims[-1]:  # collisions keep their order, so that the last write wins
        return kernel
    dims.append(dims.pop(best))
    return kernel.changed(picking_dims(dims), tuple([kernel.shape[dim] for dim in dims]))


def _scattered(kernel: Kernel) -> dict[Access, int]:
    """The accesses whose vectors are best put together one element at a time, with the strides of those.

    g++ does that only for a stride that it does not know. For others it shuffles whole vectors, or gives up.
    """
    found = {}
    for side in (set(kernel.loads), set(kernel.targets)):
        neighbours = collections.Counter((access.block, access.strides) for access in side)
        for access in side:
            stride = abs(access.strides[-1])
            if access.block is not None and not access.lookups and stride > 1 and kernel.shape[-1] > 3:
                if stride > 4 or neighbours[access.block, access.strides] != access.strides[-1]:
                    found[access] = stride
    return found


class _Function:
    """The C++ function for a kernel or a routine. It returns a bit for each check that has failed.

    Attributes:
        text: Its parameters and body. They do not depend on where the blocks are, so equal kernels share them.
        places: What the caller passes for each pointer, or number, after the range of jobs.
        jobs: In how many parts threads can share it. With 0 it takes no range.
    """

    def __init__(self, statement: Kernel | Routine, threads: int) -> None:
        self.places: list[Access] = []
        self.failures: list[Failure] = []
        self.definitions: dict[str, None] = {}
        self.jobs, self._threads = 0, threads if work_of(statement) >= WORTH_THREADS else 1
        self._lines: list[str] = []
        self._variables: dict[tuple[torch.dtype, str], str] = {}
        self._has_read_a_target = False
        self._scattered: dict[Access, int] = {}
        self._written = set(blocks_of(statement.targets))
        if isinstance(statement, Routine):
            lines = self._routine(statement)
        else:
            lines = self._product(statement) or self._kernel(_loop_nest(statement))
            lines[:0] = [f"const int64_t by{n} = td::hidden({n});" for n in sorted(set(self._scattered.values()))]
        parameters = ["int64_t begin", "int64_t end"] * bool(self.jobs)
        for i, (block, *_) in enumerate(self.places):
            is_alone = block not in self._written or sum(each.block is block for each in self.places) == 1
            kind = "int64_t" if block is None else f"{_memory_type(block)}*{' __restrict' * is_alone}"
            parameters.append(f"{kind} p{i}")
        start = "int failed = 0; const int64_t hidden_zero = td::opaque_zero();"
        self.text = "\n".join([f"({', '.join(parameters)}) {{", start, *lines, "return failed;", "}"])

    def _base(self, access: Access) -> tuple[str, int]:
        """The parameter that an access starts from, and how far from it."""
        for i, each in enumerate(self.places):
            if each.block is access.block and each.counters == access.counters:
                return f"p{i}", access.offset - each.offset
        self.places.append(Access(access.block, (), access.offset, (), access.counters))
        return f"p{len(self.places) - 1}", 0

    def _element(self, access: Access) -> str:
        terms = [(f"i{dim}", stride) for dim, stride in enumerate(access.strides)]
        if access in self._scattered:
            terms[-1] = f"{terms[-1][0]} * by{self._scattered[access]}", 1 if access.strides[-1] > 0 else -1
        terms += [(self._value(each.position), each.stride) for each in access.lookups]
        if access.block is None and not access.counters:
            return _sum(terms, access.offset)
        name, offset = self._base(access)
        return _sum([(name, 1), *terms], offset) if access.block is None else f"{name}[{_sum(terms, offset)}]"

    def _value(self, expression: Expression) -> str:
        """The variable for an expression at the element `i0, i1, ...`. Each distinct one is computed once."""
        if isinstance(expression, Access):
            code = self._element(expression)
            self._has_read_a_target |= (
                expression.block in self._written and (expression.dtype, code) not in self._variables
            )
        elif isinstance(expression, Constant):
            code = _constant(*expression)
        else:
            arguments, failure = list(map(self._value, expression.arguments)), expression.failure
            if failure is not None and failure not in self.failures:
                self.failures.append(failure)
            bit = 0 if failure is None else 1 << self.failures.index(failure)
            code = expression.operation.code.format(*arguments, report=f"td::Report{{failed, {bit}}}")
            self.definitions[expression.operation.definitions] = None
        if (key := (expression.dtype, code)) not in self._variables:
            self._variables[key] = f"v{len(self._lines)}"
            self._lines.append(f"const {_value_type(expression.dtype)} {self._variables[key]} = {code};")
        return self._variables[key]

    def _store(self, target: Access, value: Expression) -> None:
        name = self._value(value)
        self._variables[target.dtype, element := self._element(target)] = name
        if target.block is not None and not target.block.is_local:
            self._lines.append(f"{element} = {name};")

    def _outermost(self, shape: Shape, dims: Sequence[int], lines: list[str]) -> list[str]:
        """Loops whose rounds are independent."""
        jobs = math.prod([shape[dim] for dim in dims])
        if self._threads == 1 or jobs == 1:
            return _loops(shape, dims, ["{", *lines, "}"])
        self.jobs, positions = jobs, []
        for dim in dims:
            jobs //= shape[dim]
            positions.append(f"const int64_t i{dim} = job / {jobs} % {shape[dim]};")
        return ["for (int64_t job = begin; job < end; job++) {", *positions, *lines, "}"]

    def _in_strips(self, shape: Shape, dims: Sequence[int], width: int, may_overlap: bool, body: _Strip) -> list[str]:
        """`_outermost`, with one more loop, which takes the last dim in strips that start at `first`.

        If a result may be computed twice, the last strip overlaps the one before, so that all are whole vectors.
        """
        size, first, count = shape[-1], f"i{len(shape)} * {width}", str(width)
        if size % width and may_overlap and self._threads == 1:
            first = f"td::min<int64_t>({first}, {size - width})"
        elif size % width:
            count = f"td::min<int64_t>({width}, {size} - first)"
        lines = [f"const int64_t first = {first};", *body(count)]
        return self._outermost((*shape, math.ceil(size / width)), [*dims, len(shape)], lines)

    def _vector_loop(
        self, dim: int, count: int | str, lines: list[str], first: str = "first", vectors: int = 1
    ) -> list[str]:
        """A loop over `count` elements of a dim, which are numbered by `j`, and take so many `vectors` at once."""
        totals = ["failed"] * bool(self.failures)
        if vectors > 1:  # a compiler takes as many elements as fill a vector of the narrowest type in the loop
            totals, lines = [*totals, "narrow"], [*lines, "narrow |= j;"]
        loop = [
            " ".join(["#pragma omp simd", *[f"reduction(|: {total})" for total in totals]]),
            f"for (int64_t j = 0; j < {count}; j++) {{",
            *[f"const int64_t i{dim} = {first} + j;", *lines, "}"],
        ]
        return ["{", f"int{32 // vectors}_t narrow = 0;", *loop, "td::keep(narrow);", "}"] if vectors > 1 else loop

    def _kernel(self, kernel: Kernel) -> list[str]:
        self._scattered = _scattered(kernel)
        if kernel.reduction is not None:
            return self._reduction(kernel)
        for store in kernel.stores:
            self._store(*store)
        shape, (*outer, inner), target = kernel.shape, range(len(kernel.shape)), kernel.targets[0]
        size, may_repeat, vectors = shape[inner], not self._has_read_a_target, _vectors_at_once(kernel, shape[inner])
        row = (
            self._vector_loop(inner, size, self._lines, "0", vectors)
            if size > 3
            else _loops(shape, [inner], self._lines)
        )

        def strip(count: str) -> list[str]:
            return self._vector_loop(inner, count, self._lines, vectors=vectors)

        if kernel.collides:  # a row is vectorized if its own elements go to different places
            positions = Kernel(shape, [Store(target, Constant(0, target.dtype))]).loads
            is_apart = target.strides[inner] and not any(each.strides[inner] for each in positions)
            return _loops(shape, outer, row if is_apart else _loops(shape, [inner], self._lines))
        if outer and size > 4 * _TILE and any(abs(x.strides[inner]) >= 128 for x in kernel.targets + kernel.loads):
            width = max(_TILE, vectors * LANES)
            return self._in_strips(shape, [], width, may_repeat, lambda count: _loops(shape, outer, strip(count)))
        if self._threads > 1 and size > 8192:
            return self._in_strips(shape, outer, 4096, False, strip)
        if may_repeat and self._threads == 1 and size > 4 and size % (width := vectors * _whole_vector(size)):
            return self._in_strips(shape, outer, width, True, strip)
        return self._outermost(shape, outer, row)

    def _reduction(self, kernel: Kernel) -> list[str]:
        """The last dim is taken in strips, with a running total for each place in a strip."""
        shape, (*outer, inner), (target, value) = kernel.shape, range(len(kernel.shape)), kernel.stores[0]
        kept, reduced = [d for d in outer if target.strides[d]], [d for d in outer if not target.strides[d]]
        size, is_along_rows, chain = shape[inner], not target.strides[inner], math.prod([shape[d] for d in reduced])
        width = vector = _whole_vector(size)
        if is_along_rows:
            width *= 4 if size >= 16 * vector else 1
            chain *= math.ceil(size / width)
        else:  # several totals side by side need not wait for each other
            width *= min(range(1, min(size // vector, 5) + 1), key=lambda n: math.ceil(size / (n * vector)) * (n + 2))
        combine, kind = _REDUCTIONS[str(kernel.reduction)], C_TYPES[value.dtype]
        longest = 4 * _LONG_SUM if kernel.reduction == "dot" else _LONG_SUM
        is_long = combine == "Sum" and value.dtype.is_floating_point and chain > longest
        totals = f"td::LongSums<{kind}, {width}>" if is_long else f"td::Totals<td::{combine}, {kind}, {width}>"
        terms = value.arguments if kernel.reduction == "dot" and isinstance(value, Apply) else [value]
        counts = "int(j) >= seen" if is_along_rows and size % width else "true"
        step = f"totals.add({counts}, j, {', '.join(map(self._value, terms))});"
        adding, result = [*self._lines, step], self._element(target)
        if not is_along_rows:

            def strip(count: str) -> list[str]:
                finish = self._vector_loop(inner, count, [f"{result} = totals[j];"])
                return [f"{totals} totals;", *_loops(shape, reduced, self._vector_loop(inner, count, adding)), *finish]

            return self._in_strips(shape, kept, width, True, strip)
        row = [
            f"for (int64_t next = 0; next < {size}; next += {width}) {{",
            f"const int64_t first = td::min<int64_t>(next, {size - width});"
            if size % width
            else "const int64_t first = next;",
            "const int seen = next - first;",
            *self._vector_loop(inner, width, adding),
            "}",
        ]
        whole = [f"{totals} totals;", *_loops(shape, reduced, row)]
        if not kept or shape[kept[-1]] < 8 or is_long or width < 4 or size > 256 or self._threads > 1:
            return self._outermost(shape, kept, [*whole, f"{result} = totals.all();"])
        # The totals of several short rows are folded together, which takes far fewer shuffles.
        *kept, dim = kept
        count = _whole_vector(shape[dim])
        lines = [
            f"for (int64_t below = 0; below < {shape[dim]}; below += {count}) {{",
            f"const int64_t top = td::min<int64_t>(below, {shape[dim] - count});",
            f"td::Rows<td::{combine}, {kind}, {count}, {width}> rows;",
            "#pragma GCC unroll 1",
            f"for (int64_t row = 0; row < {count}; row++) {{",
            *[f"const int64_t i{dim} = top + row;", *whole, "rows.keep(row, totals);", "}"],
            *["rows.fold();", *self._vector_loop(dim, count, [f"{result} = rows[j];"], "top"), "}"],
        ]
        return self._outermost(shape, kept, lines)

    def _product(self, kernel: Kernel) -> list[str]:
        """Calls of product.h, or nothing if the kernel is no matrix product or is too narrow for tiles."""
        value = kernel.stores[0].value
        if kernel.reduction != "dot" or not value.dtype.is_floating_point or not isinstance(value, Apply):
            return []
        if not all(map(as_load, value.arguments)):
            return []
        strides = kernel.targets[0].strides
        kernel = in_fewest_dims(kernel, sorted(range(len(strides)), key=lambda dim: -strides[dim]))
        shape, out, (left, right) = kernel.shape, kernel.targets[0], kernel.loads
        depth, column = len(shape) - 1, len(shape) - 2
        if column < 0 or out.strides[depth] or out.strides[column] != 1 or shape[column] < 4:
            return []
        left, right = (right, left) if left.strides[column] else (left, right)
        rows = [dim for dim in range(column) if not right.strides[dim]]
        if left.strides[column] or not (rows or right.strides[column] == 1):
            return []
        row = max(rows, key=shape.__getitem__, default=None)
        batch = [dim for dim in range(column) if dim != row]
        sizes = [1 if row is None else shape[row], shape[column], shape[depth]]
        steps = [
            0 if dim is None else x.strides[dim]
            for x, dim in [(left, row), (left, depth), (right, depth), (right, column), (out, row)]
        ]
        starts = ", ".join(
            f"&{self._element(picking_dims([d if d in batch else None for d in range(len(shape))])(x))}"
            for x in (left, right, out)
        )
        name = f"td::Product<{', '.join(map(str, [C_TYPES[out.dtype], *sizes, *steps]))}>"
        parts = self._threads // math.gcd(self._threads, math.prod([shape[dim] for dim in batch]))
        if parts == 1:
            return self._outermost(shape, batch, [f"{name}::whole({starts});"])
        return self._outermost(
            (*shape, parts), [*batch, len(shape)], [f"{name}::part({starts}, i{len(shape)}, {parts});"]
        )

    def _routine(self, routine: Routine) -> list[str]:
        batch, matrices = routine.batch_ndim, []
        if routine.name == "topk":
            self.definitions[header("topk.h")] = None
        for i, access in enumerate(routine.targets + routine.loads):
            dims = slice(batch + 2 * i, batch + 2 * i + 2)
            layout = ", ".join(map(str, [_memory_type(access.block), *routine.shape[dims], *access.strides[dims]]))
            matrices.append(
                f"td::Matrix<{layout}>{{&{self._element(access._replace(strides=access.strides[:batch]))}}}"
            )
        options = f"<{', '.join(map(str, routine.options))}>" * bool(routine.options)
        return self._outermost(routine.shape, range(batch), [f"td::{routine.name}{options}({', '.join(matrices)});"])


class Source:
    """The C++ for a lowered graph, for so many threads. runtime.h says how `run` is called and what it returns.

    Attributes:
        workspace_size: How many bytes it needs for intermediate values.
        torch_calls: The steps that it asks Python to run, by number.
        failures: What to raise for each check, by number.
        kernels: How many kernels and routines the program has.
    """

    def __init__(self, lowered: Lowered, threads: int) -> None:
        self.torch_calls: list[TorchCall] = []
        self.failures: list[Failure] = []
        self.kernels = 0
        self._threads = threads
        self._functions: dict[str, str] = {}
        self._definitions: dict[str, None] = {}
        self._counters: dict[Counter, str] = {}
        self._pointers = {block: f"tensors[{i}]" for i, block in enumerate(lowered.inputs + lowered.outputs)}
        private = [each.private for each in walk(lowered.statements) if isinstance(each, Shares)]
        offsets, self._shared_size = place(lowered.statements, set(self._pointers).union(*private))
        self.workspace_size = self._shared_size
        self._pointers |= {block: f"(workspace + {offset})" for block, offset in offsets.items()}
        opening = 'extern "C" int run(char** tensors, char* workspace, td::Host* host, void* python) {'
        start = "td::Call call(host, python); td::Thread thread(call);"
        self._run = "\n".join([opening, start, *self._statements(lowered.statements), "return 0;", "}", ""])

    def __str__(self) -> str:
        return self.files(1)[0]

    def files(self, count: int) -> list[str]:
        """The program as files that can be compiled at the same time, and then linked."""
        parts: list[list[str]] = [[self._run], *[[] for _ in range(count - 1)]]
        for text, name in self._functions.items():
            min(parts, key=lambda part: sum(map(_time_to_compile, part))).insert(0, f"TD_KERNEL {name}{text}")
        declarations = [f"TD_KERNEL {name}{text.partition(' {')[0]};" for text, name in self._functions.items()]
        parts[0].insert(0, "\n".join(declarations * (count > 1)))
        return ["\n".join([*map(header, _HEADERS), *self._definitions, *part]) for part in parts]

    @property
    def time_to_compile(self) -> float:
        """Roughly, in seconds."""
        return sum(map(_time_to_compile, [self._run, *self._functions]))

    def _place(self, access: Access) -> str:
        offset = _sum([(self._counters[counter], stride) for counter, stride in access.counters], access.offset)
        if access.block is None:
            return offset
        pointer = f"({_memory_type(access.block)}*){self._pointers.get(access.block, 'workspace')}"
        return pointer if offset == "0" else f"({pointer} + {offset})"

    def _statements(self, statements: Sequence[Statement]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Kernel() | Routine():
                return [self._call(_Function(statement, self._threads))]
            case TorchCall(_, targets, loads):
                self.torch_calls.append(statement)
                addresses = f"void* addresses[] = {{{', '.join([*map(self._place, loads + targets), 'nullptr'])}}};"
                return [f"{{ {addresses} TD_TRY(call.run_in_python({len(self.torch_calls) - 1}, addresses)); }}"]
            case Raise():
                return ["return td::FAILED_IN_SHARE;"]
            case Repeat():
                return self._loop(statement)
            case Choose(index, bodies):
                cases = [[f"case {i}: {{", *self._statements(body), "break;", "}"] for i, body in enumerate(bodies)]
                return [f"switch (*{self._place(index)}) {{", *[line for case in cases for line in case], "}"]
            case InFirstShare([body], counter):
                return [f"if ({self._counters[counter]} == 0) {{", *self._statements(body), "}"] if body else []
            case Shares():
                return self._shares(statement)
        raise AssertionError(f"{statement} is left in a finished program")

    def _call(self, function: _Function) -> str:
        self.kernels += 1
        self._definitions |= function.definitions
        name = self._functions.setdefault(function.text, f"kernel{len(self._functions)}")
        call = f"{name}({', '.join(['begin', 'end'] * bool(function.jobs) + list(map(self._place, function.places)))})"
        if function.jobs:
            job = f"[&](int64_t begin, int64_t end) {{ return {call}; }}"
            call = f"call.in_threads({self._threads}, {function.jobs}, {job})"
        if not function.failures:
            return f"{call};"
        self.failures += function.failures
        return f"TD_CHECK({call}, {len(self.failures) - len(function.failures)});"

    def _loop(self, loop: Repeat) -> list[str]:
        step = self._counters.setdefault(loop.counter, f"step{len(self._counters)}")
        count = loop.length if loop.limit is None else f"*{self._place(loop.limit)}"
        if count is None:
            lines = ["while (true) {"]
        elif loop.reverse:
            lines = [f"for (int64_t {step} = {count} - 1; {step} >= 0; {step}--) {{"]
        else:
            lines = [f"for (int64_t {step} = 0; {step} < {count}; {step}++) {{"]
        lines += [] if loop.condition is None else [f"if (!*{self._place(loop.condition)}) break;"]
        return [*lines, *self._statements(loop.body), f"TD_TRY(thread.worked({_work_outside_loops(loop.body)}));", "}"]

    def _shares(self, shares: Shares) -> list[str]:
        first, size = self._counters.setdefault(shares.counter, f"member{len(self._counters)}"), 0
        threads, self._threads, lines = self._threads, 1, []
        for body, condition in zip(
            shares.bodies, [f"{first} + {shares.size} <= {shares.counter.count}", "true"], strict=False
        ):
            offsets, own_size = place(body, self._pointers)
            self._pointers |= {block: f"(own + {offset})" for block, offset in offsets.items()}
            size = max(size, own_size + 2 * ALIGNMENT)  # so that no two threads share a pair of cache lines
            lines += [
                f"if ({condition}) {{",
                *self._statements(body),
                f"return thread.worked({_work_outside_loops(body)});",
                "}",
            ]
        self._threads, count = threads, math.ceil(shares.counter.count / shares.size)
        self.workspace_size = max(self.workspace_size, self._shared_size + size * min(count, shares.threads))
        return [
            f"TD_TRY(thread.in_shares({shares.threads}, {count}, [=, &call](td::Thread& thread) -> int {{",
            f"const int64_t {first} = thread.share * {shares.size};",
            f"char* const own = workspace + {self._shared_size} + thread.number * int64_t({size});",
            *lines,
            "}));",
        ]


def _work_outside_loops(statements: Sequence[Statement]) -> int:
    inner = [body for each in statements if isinstance(each, (Choose, Shares)) for body in each.bodies]
    return 64 + sum(64 + work_of(each) for each in statements) + sum(map(_work_outside_loops, inner))


def _time_to_compile(text: str) -> float:
    return 0.004 + len(text) * 1e-5 + 0.03 * ("td::Product" in text or "td::Matrix" in text)
