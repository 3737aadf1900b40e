"""A graph as text, with the user's lines as comments."""

import os
from collections.abc import Sequence

from tdfunc.graph.operations import Effect, OnCopies
from tdfunc.graph.steps import Branch, Buffer, Call, Graph, Loop, Origin, Step, View


def operation_name(op: object) -> str:
    """An operation's name without its overload, such as `add`."""
    if isinstance(op, Effect):
        return op.kind
    if isinstance(op, OnCopies):
        return operation_name(op.op)
    return getattr(op, "__name__", type(op).__name__).partition(".")[0]


def describe_origin(origin: Origin) -> str:
    """A user's line, on one line."""
    return f"{'backward of ' * origin.is_backward}{os.path.basename(origin.file)}:{origin.line}: {origin.code}".strip()


def describe_step(step: Step) -> str:
    """A step and its line, in a few words."""
    name = operation_name(step.op) if isinstance(step, Call) else type(step).__name__.lower()
    return f"{name} at {describe_origin(step.origin)}"


def graph_text(graph: Graph) -> str:
    """`str(graph)`."""
    printer = _Printer()
    printer.lines.append(f"graph({printer.declare(graph.inputs)}):")
    printer.body(graph.steps, 1)
    printer.write(1, f"return {printer.values(graph.outputs)}")
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._variables: dict[Buffer, str] = {}
        self._last_origin = Origin()

    def write(self, depth: int, line: str) -> None:
        self.lines.append("  " * depth + line)

    def _name(self, buffer: Buffer) -> str:
        return self._variables.setdefault(buffer, f"v{len(self._variables)}")

    def declare(self, buffers: Sequence[Buffer]) -> str:
        return ", ".join(f"{self._name(x)}: {str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in buffers)

    def _value(self, value: object) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{self.values(value)}]"
        if not isinstance(value, View):
            return repr(value)
        if value == value.buffer.whole:
            return self._name(value.buffer)
        offset = f", offset={value.offset}" if value.offset else ""
        return f"{self._name(value.buffer)}.view({list(value.shape)}, strides={list(value.strides)}{offset})"

    def values(self, values: Sequence[object]) -> str:
        return ", ".join(map(self._value, values))

    def body(self, steps: Sequence[Step], depth: int) -> None:
        for step in steps:
            if step.origin.file and step.origin != self._last_origin:
                self.write(depth, f"# {describe_origin(step.origin)}")
                self._last_origin = step.origin
            assignment = f"{self.declare(step.results)} = " if step.results else ""
            if isinstance(step, Loop):
                self._loop(step, assignment, depth)
            elif isinstance(step, Branch):
                self._branch(step, assignment, depth)
            else:
                keywords = [f"{name}={self._value(value)}" for name, value in step.kwargs.items()]
                arguments = ", ".join([*map(self._value, step.args), *keywords])
                self.write(depth, f"{assignment}{operation_name(step.op)}({arguments})")

    def _loop(self, loop: Loop, assignment: str, depth: int) -> None:
        schedule = [] if loop.length is None else [f"{loop.length} steps"]
        schedule += [] if loop.limit is None else [f"only the first {self._value(loop.limit)}"]
        schedule += ["in reverse"] if loop.reverse else []
        schedule += [f"while {self._name(loop.carries[0].buffer)}"] if loop.is_conditional else []
        self.write(depth, f"{assignment}loop({', '.join(schedule)}):")
        for carry in loop.carries:
            self.write(depth + 1, f"carry {self.declare([carry.buffer])}, at first {self._value(carry.first)}")
        for row in loop.rows:
            self.write(depth + 1, f"row {self.declare([row.buffer])} of {self._value(row.rows)}")
        self.body(loop.body, depth + 1)
        if loop.carries:
            self.write(depth + 1, f"next {self.values([carry.next for carry in loop.carries])}")
        if loop.stacks:
            self.write(depth + 1, f"stack {self.values([stack.value for stack in loop.stacks])}")

    def _branch(self, branch: Branch, assignment: str, depth: int) -> None:
        self.write(depth, f"{assignment}branch({self._value(branch.index)}):")
        for number, case in enumerate(branch.cases):
            self.write(depth + 1, f"case {number}:")
            self.body(case.body, depth + 2)
            self.write(depth + 2, f"give {self.values(case.outputs) or 'nothing'}")
