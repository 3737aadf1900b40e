"""Writing a lowered graph as a C++ file with one function, `run`."""

import bisect
import math
from collections.abc import Sequence
from pathlib import Path

from tdfunc.backends.cpu.kernels import kernel_function, memory_type
from tdfunc.backends.cpu.lowering import Lowered
from tdfunc.backends.cpu.pointwise import NATIVE_POINTWISE
from tdfunc.backends.cpu.statements import Block, Choose, Copy, Kernel, Product, Repeat, Statement, TorchCall

_ALIGNMENT = 64
#: After about this many operations a loop lets Python see to signals, such as Ctrl-C.
_WORK_BETWEEN_SIGNALS = 1 << 28


def _lifetimes(statements: Sequence[Statement]) -> dict[Block, list[int]]:
    """For each block, the first and last moment at which it is in use. A loop keeps all that it shares alive."""
    spans: dict[Block, list[int]] = {}
    clock = 0

    def touch(blocks: Sequence[Block]) -> None:
        for block in blocks:
            spans.setdefault(block.root, [clock, clock])[1] = clock

    def visit(statements: Sequence[Statement]) -> None:
        nonlocal clock
        for statement in statements:
            clock += 1
            if isinstance(statement, Repeat):
                start = clock
                touch(statement.writes())
                visit(statement.body)
                touch([block for block in statement.reads() if spans.get(block.root, [clock])[0] <= start])
                touch(statement.writes())
                pairs.extend(statement.swapped)
            elif isinstance(statement, Choose):
                touch(statement.reads()[:1] + statement.writes())
                for case in statement.cases:
                    visit(case)
                touch(statement.writes())
            else:
                touch(statement.reads() + statement.writes())

    pairs: list[tuple[Block, Block]] = []
    visit(statements)
    for current, following in pairs:  # either may hold the final value
        spans[following] = spans[current]
    return spans


def _place(spans: dict[Block, list[int]]) -> tuple[dict[Block, int], int]:
    """An offset for each block in one workspace, where those that are alive together do not overlap; and its size."""
    offsets, size = {}, 0
    alive: list[tuple[int, int, int]] = []  # the start, end and last moment of each, by address
    for block, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        # The extra line keeps blocks whose sizes are powers of two from competing for the same cache sets.
        length = (math.ceil(block.size * block.dtype.itemsize / _ALIGNMENT) + 1) * _ALIGNMENT
        alive, offset = [each for each in alive if each[2] >= first], 0
        for start, end, _ in alive:
            if offset + length <= start:
                break
            offset = end
        bisect.insort(alive, (offset, offset + length, last))
        offsets[block], size = offset, max(size, offset + length)
    return offsets, size


def _work(statement: Statement) -> int:
    """Roughly how many operations a statement takes, not counting the loops inside it."""
    if isinstance(statement, Product):
        return math.prod(statement.sizes) // 8
    return 64 + (math.prod(statement.shape) if isinstance(statement, Kernel) else 0)


class Source:
    """The C++ for a lowered graph.

    `run(tensors, workspace, threads, call_python)` takes the addresses of the inputs and then the outputs. It returns
    0, or -1 if a call of Python raised, or `8 * i + failed` if the kernel from `origins[i]` failed.

    Attributes:
        text: The file.
        workspace_size: How many bytes it needs for intermediate values.
        torch_calls: The steps that it asks Python to run, by number.
        origins: The user's line for each kernel.
    """

    def __init__(self, lowered: Lowered) -> None:
        self.torch_calls: list[TorchCall] = []
        self.origins: list[str] = []
        self._functions: dict[str, str] = {}
        self._pointers = {block: f"tensors[{i}]" for i, block in enumerate(lowered.inputs + lowered.outputs)}
        self._spans = _lifetimes(lowered.statements)
        windows = self._windows(lowered.statements)
        own = {b: span for b, span in self._spans.items() if not (b in self._pointers or b in windows or b.is_local)}
        offsets, self.workspace_size = _place(own)
        self._pointers |= {block: f"(workspace + {offset})" for block, offset in offsets.items()}
        self._variables: list[str] = []
        body = self._statements(lowered.statements)
        functions = [f"static TD_NOINLINE int {name}{text}" for text, name in self._functions.items()]
        used = {text for code, text in NATIVE_POINTWISE.values() if any(code.partition("{")[0] in f for f in functions)}
        headers = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("scalars.h", "product.h")]
        opening = 'extern "C" int run(char** tensors, char* workspace, int threads, td::CallPython call_python) {'
        lines = [*headers, *sorted(used), *functions, opening, "int64_t work = 0;", *self._variables, *body]
        self.text = "\n".join([*lines, "return 0;", "}", ""])

    def _windows(self, statements: Sequence[Statement]) -> set[Block]:
        loops = [statement for statement in statements if isinstance(statement, Repeat)]
        own = {window.block for loop in loops for window in loop.rows + loop.stacks}
        cases = [case for statement in statements if isinstance(statement, Choose) for case in statement.cases]
        return own.union(*map(self._windows, [loop.body for loop in loops] + cases))

    def _pointer(self, block: Block | None, offset: int = 0) -> str:
        assert block is not None
        return f"(({memory_type(block.dtype)}*){self._pointers.get(block.root, 'workspace')} + {offset})"

    def _as_variable(self, block: Block) -> str:
        """Make the address of a block a variable, which a loop can change."""
        name = f"block{len(self._variables)}"
        self._variables.append(f"char* {name} = {self._pointers.get(block, 'nullptr')};")
        self._pointers[block] = name
        return name

    def _statements(self, statements: Sequence[Statement]) -> list[str]:
        for loop in statements:  # their first values are stored before the loop, at wherever the blocks are then
            for current, following in loop.swapped if isinstance(loop, Repeat) else ():
                self._as_variable(current), self._as_variable(following)
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Kernel():
                text, blocks = kernel_function(statement)
                name = self._functions.setdefault(text, f"kernel{len(self._functions)}")
                self.origins.append(statement.origin)
                call = f"{name}({', '.join(['threads', *map(self._pointer, blocks)])})"
                return [f"if (int failed = {call}) return {8 * (len(self.origins) - 1)} + failed;"]
            case Copy(source, target):
                size = target.size * target.dtype.itemsize
                return [f"__builtin_memcpy({self._pointer(target)}, {self._pointer(source)}, {size});"]
            case Product(sizes, left, right, target):
                layout = ", ".join(map(str, [memory_type(target.dtype), *sizes, *left.strides, *right.strides]))
                factors = [self._pointer(access.block, access.offset) for access in (left, right)]
                return [f"td::Product<{layout}>::run({', '.join(factors)}, {self._pointer(target)}, threads);"]
            case TorchCall(_, inputs, results):
                self.torch_calls.append(statement)
                pointers = ["nullptr", *[self._pointer(*each) for each in inputs], *map(self._pointer, results)]
                call = f"td::call(call_python, {len(self.torch_calls) - 1}, addresses)"
                return [f"{{ void* addresses[] = {{{', '.join(pointers)}}}; if (!{call}) return -1; }}"]
            case Repeat():
                return self._loop(statement)
            case Choose(index, cases, _):
                lines = [f"switch (*{self._pointer(index.block, index.offset)}) {{"]
                for number, case in enumerate(cases):
                    lines += [f"case {number}: {{", *self._statements(case), "break;", "}"]
                return [*lines, "}"]

    def _loop(self, loop: Repeat) -> list[str]:
        condition = loop.condition and f"*{self._pointer(loop.condition.block, loop.condition.offset)}"
        if loop.length is None:
            lines = [f"while ({condition}) {{"]
        else:
            count = loop.length if loop.limit is None else f"*{self._pointer(loop.limit.block, loop.limit.offset)}"
            bounds = f"{count} - 1; step >= 0; step--" if loop.reverse else f"0; step < {count}; step++"
            lines = [f"for (int64_t step = {bounds}) {{", *([f"if (!{condition}) break;"] if condition else [])]
        for block, whole, offset, stride in loop.rows + loop.stacks:
            lines.append(f"{self._as_variable(block)} = (char*)({self._pointer(whole, offset)} + step * {stride});")
        lines += self._statements(loop.body)
        for current, following in loop.swapped:
            lines.append(f"td::swap({self._pointers[current]}, {self._pointers[following]});")
        lines.append(f"if ((work += {1 + sum(map(_work, loop.body))}) > {_WORK_BETWEEN_SIGNALS}) {{")
        lines += [
            "void* addresses[] = {nullptr};",
            "work = 0;",
            "if (!td::call(call_python, -1, addresses)) return -1;",
        ]
        lines += ["}", "}"]
        return lines
