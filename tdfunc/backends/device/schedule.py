"""From a graph to the instructions that the host carries out.

The host waits for the device only to learn the condition of a `while_loop`, the number of steps of its backward pass,
or the index of a large branch, and before it calls Python. So:

- A loop's step counter lives on the device, and each step is the same launches.
- A small branch runs all its cases, and chooses among their results.
- A check only notes the first failure, with the values for its error. An invalid index is replaced before it is used,
  since an assertion on the device would end the process's use of the GPU.

Every buffer of the instructions is a new one, which stands for memory on the program's one device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.device.pieces import Action, Piece, Values, call_own_operation, read
from tdfunc.graph import operations
from tdfunc.graph.operations import Invalid, invalid_values
from tdfunc.graph.printer import operation_name
from tdfunc.graph.steps import Branch, Buffer, Call, Graph, Loop, Step, View, all_steps, map_arguments, returned_values

aten = torch.ops.aten

#: One CUDA graph holds up to this many pieces of a loop. More would only take longer to capture.
MOST_PIECES = 16
#: A branch whose cases compute fewer elements than this costs less to run whole than to wait for.
_SMALL_BRANCH = 1 << 22
#: The starts of the names of operations whose CUDA kernels wait for the device, or assert what no guard here covers.
_WAIT_FOR_THE_DEVICE = tuple(
    "linalg_eig linalg_svd linalg_lstsq linalg_pinv linalg_matrix_exp linalg_ldl_solve cholesky_inverse ctc_loss "
    "histc bincount repeat_interleave masked_scatter multinomial".split()
)


@dataclasses.dataclass(eq=False)
class Launches:
    """Pieces that follow each other with no need of the host, so that one CUDA graph can hold them."""

    pieces: list[Piece]


class OnHost(NamedTuple):
    """A step that Python runs by itself, on the devices that the trace gave its buffers."""

    step: Call


class Repeat(NamedTuple):
    body: list["Instruction"]
    #: A number of steps, a buffer that holds one, or `None` for no bound.
    length: int | Buffer | None
    #: A boolean that is tested before each step.
    condition: Buffer | None
    #: Calls that update a progress bar. The host makes them when it sees fit.
    progress: list[Call]
    #: Several steps at once, and how many, if the body is nothing but launches.
    several: tuple[Launches, int] | None


class Choose(NamedTuple):
    chosen: Buffer
    cases: list[list["Instruction"]]


Instruction: TypeAlias = Launches | OnHost | Repeat | Choose
#: For each buffer of the graph that is in scope, the one that stands for it.
_Names: TypeAlias = dict[Buffer, Buffer]


def _kind(step: Step) -> str | None:
    return step.op.kind if isinstance(step, Call) and isinstance(step.op, operations.Effect) else None


def _is_check(step: Call) -> bool:
    return _kind(step) == "failure" or step.op in (operations.require_true, aten._linalg_check_errors.default)


def _named_arguments(step: Call, args: Any, kwargs: Any) -> dict[str, Any]:
    op = step.op.op if isinstance(step.op, operations.OnCopies) else step.op
    return _torch.named_arguments(op, args, kwargs) if hasattr(op, "namespace") else {}


class Schedule:
    """A graph's instructions.

    Attributes:
        instructions: The whole program.
        inputs: The buffers for the graph's inputs.
        outputs: Its outputs, as views of `buffers`.
        buffers: All that need memory.
        failure: An int64 that is 0, or the number of the first check that failed.
        reports: By that number, the error, or the call that raises it.
    """

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.device, self.failure = device, self._scalar(torch.int64, device)
        self.reports: dict[int, Call | tuple[type[Exception], str]] = {}
        self._instructions: list[Instruction] = []
        self._actions: list[Action] = []
        self._pieces: list[Piece] = []
        self._progress: list[Call] = []
        #: What the host itself reads or writes.
        self._for_host: list[Buffer] = [self.failure]

        names: _Names = {}
        self.inputs = [self._define(buffer, names) for buffer in graph.inputs]
        self._steps(graph.steps, names, None)
        self._cut()
        self.instructions, self.outputs = self._instructions, self._renamed(graph.outputs, names)
        needed = [
            *self._for_host,
            *[view.buffer for view in self.outputs],
            *[b for p in self._pieces for b in p.inputs],
        ]
        self.buffers = dict.fromkeys(needed)
        for piece in self._pieces:
            written = dict.fromkeys([buffer for action in piece.actions for buffer in action.writes])
            piece.outputs = [buffer for buffer in written if buffer in self.buffers]

    @staticmethod
    def _scalar(dtype: torch.dtype, device: torch.device) -> Buffer:
        return Buffer(dtype, device, (), ())

    def _define(self, buffer: Buffer, names: _Names) -> Buffer:
        names[buffer] = dataclasses.replace(buffer)
        return names[buffer]

    def _renamed(self, value: Any, names: _Names) -> Any:
        return map_arguments(lambda view: dataclasses.replace(view, buffer=names[view.buffer]), View, value)

    def _compute(self, target: Buffer, fn: Callable[..., Tensor], *views: View) -> Buffer:
        """Append the action `target = fn(*views)`."""

        def run(values: Values) -> None:
            values[target] = fn(*[read(values, view) for view in views])

        self._actions.append(Action([view.buffer for view in views], [target], run))
        return target

    def _assign(self, targets: Sequence[Buffer], views: Sequence[View]) -> None:
        """Append an action that gives each target its value, all at once."""

        def run(values: Values) -> None:
            values.update(zip(targets, [read(values, view) for view in views], strict=True))

        self._actions.append(Action([view.buffer for view in views], targets, run))

    def _cut(self, is_fused: bool = True) -> None:
        """End the present piece."""
        if self._actions:
            self._pieces.append(Piece(self._actions, is_fused))
            self._actions = []
            self._append(Launches(self._pieces[-1:]))

    def _append(self, instruction: Instruction) -> None:
        last = self._instructions[-1] if self._instructions else None
        if isinstance(instruction, Launches) and isinstance(last, Launches):
            last.pieces += instruction.pieces
        else:
            self._instructions.append(instruction)

    def _block(self, fill: Callable[[], None]) -> list[Instruction]:
        """The instructions that `fill` makes, apart from those around them."""
        self._cut()
        outer, self._instructions = self._instructions, []
        fill()
        self._cut()
        block, self._instructions = self._instructions, outer
        return block

    def _steps(self, steps: Sequence[Step], names: _Names, is_taken: Buffer | None) -> None:
        """`is_taken` is a boolean for the steps of a case that runs although it may not be the chosen one."""
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step, names)
            elif isinstance(step, Branch):
                self._branch(step, names, is_taken)
            else:
                args, kwargs = self._renamed((step.args, step.kwargs), names)
                results = [self._define(result, names) for result in step.results]
                self._call(dataclasses.replace(step, args=args, kwargs=kwargs, results=results), is_taken)

    # Calls

    def _needs_host(self, step: Call) -> bool:
        if not step.results:
            return not _is_check(step) and _kind(step) != "progress"
        given = _named_arguments(step, step.args, step.kwargs)
        has_no_rows = any([0 in view.shape for view in step.reads()]) and ("index" in given or "indices" in given)
        if self.device.type == "cpu":
            return has_no_rows
        # Attention with dropout hands its backward pass a seed, which must stay on the CPU.
        draws_on_cpu = (step.is_random and step.results[0].device != self.device) or bool(given.get("dropout_p"))
        return has_no_rows or draws_on_cpu or operation_name(step.op).lstrip("_").startswith(_WAIT_FOR_THE_DEVICE)

    def _call(self, step: Call, is_taken: Buffer | None) -> None:
        if self._needs_host(step):
            self._cut()
            self._for_host += [view.buffer for view in step.reads()] + step.results
            self._append(OnHost(step))
        elif _kind(step) == "progress":
            self._for_host += [view.buffer for view in step.reads()]
            self._progress.append(step)
        elif not step.results:
            self._check(step, is_taken)
        else:
            if step.is_random:
                self._cut()
            self._kernel(step, is_taken)
            if step.is_random:
                self._cut(is_fused=False)

    def _note_failure(self, values: Values, number: int, has_failed: Tensor, is_taken: Buffer | None) -> Tensor:
        """Put `number` into `failure`, unless that has one. Returns whether it did."""
        is_first = has_failed & (values[self.failure] == 0)
        is_first = is_first if is_taken is None else is_first & values[is_taken]
        values[self.failure] = torch.where(is_first, number, values[self.failure])
        return is_first

    def _kernel(self, step: Call, is_taken: Buffer | None) -> None:
        op = step.op.op if isinstance(step.op, operations.OnCopies) else step.op
        stand_ins = map_arguments(lambda v: torch.empty(v.shape, dtype=v.dtype, device="meta"), View, step.args)
        checks = (
            list(invalid_values(op, given))[:1] if (given := _named_arguments(step, stand_ins, step.kwargs)) else []
        )
        number = len(self.reports) + 1
        for check in checks:
            self.reports[number] = check.error, f"{check.message}, inside tdfunc.jit at {step.origin}"
        reads = [view.buffer for view in step.reads()]

        def run(values: Values) -> None:
            # A view of its own for each argument, so that replacing an index leaves the same tensor elsewhere alone.
            arguments = map_arguments(lambda view: read(values, view)[...], View, (step.args, step.kwargs))
            args, kwargs = map_arguments(lambda _: self.device, torch.device, arguments)
            for check in invalid_values(op, _named_arguments(step, args, kwargs)) if checks else ():
                self._note_failure(values, number, check.is_invalid.any(), is_taken)
                args, kwargs = map_arguments(functools.partial(_made_harmless, check), Tensor, (args, kwargs))
            if op in (operations.overwrite, operations.reinterpret):
                returned: list[Any] = [call_own_operation(op, args, reads)]
            elif "empty" in operation_name(op):  # zeros, so that two runs can be compared
                returned = [None]
            else:
                returned = returned_values(step.op(*args, **kwargs))
            for position, result in zip(step.positions, step.results, strict=False):
                x = returned[position]
                if x is None or x.device != self.device:  # not asked for, or the unused seed of attention
                    x = torch.zeros(result.shape, dtype=result.dtype, device=self.device)
                values[result] = x.to(result.dtype).expand(result.shape)

        extra = [self.failure] * len(checks)
        conditions = [is_taken] if is_taken and checks else []
        self._actions.append(Action(reads + extra + conditions, step.results + extra, run))

    def _check(self, step: Call, is_taken: Buffer | None) -> None:
        """Note whether a check fails. If it is the first that does, keep its arguments, to call it with them later."""
        kept = {view: view.new_buffer() for view in step.reads()}
        number = len(self.reports) + 1
        self.reports[number] = dataclasses.replace(step, args=map_arguments(lambda v: kept[v].whole, View, step.args))
        self._for_host += kept.values()

        def run(values: Values) -> None:
            if _kind(step) == "failure":
                has_failed = torch.ones((), dtype=torch.bool, device=self.device)
            else:
                first = read(values, step.args[0])
                has_failed = ~first.all() if step.op is operations.require_true else (first != 0).any()
            is_first = self._note_failure(values, number, has_failed, is_taken)
            for view, buffer in kept.items():
                values[buffer] = torch.where(is_first, read(values, view), values[buffer])

        writes = [self.failure, *kept.values()]
        conditions = [is_taken] if is_taken else []
        self._actions.append(Action([view.buffer for view in kept] + writes + conditions, writes, run))

    # Branches and loops

    def _is_small(self, branch: Branch) -> bool:
        steps = list(all_steps([branch]))
        if any([isinstance(s, Loop) or s.is_random or (isinstance(s, Call) and self._needs_host(s)) for s in steps]):
            return False
        return sum([math.prod(result.shape) for step in steps for result in step.results]) < _SMALL_BRANCH

    def _branch(self, branch: Branch, names: _Names, is_taken: Buffer | None) -> None:
        index = self._compute(self._scalar(torch.int64, self.device), Tensor.long, self._renamed(branch.index, names))
        results = [self._define(result, names) for result in branch.results]

        def run_case(number: int, is_this: Buffer | None) -> list[View]:
            self._steps(branch.cases[number].body, own := dict(names), is_this)
            return self._renamed(branch.cases[number].outputs, own)

        def run_alone(number: int) -> None:
            self._assign(results, run_case(number, None))

        if len(branch.cases) == 1:
            self._assign(results, run_case(0, is_taken))
        elif self._is_small(branch):
            for number in range(len(branch.cases)):
                is_this = self._compute(self._scalar(torch.bool, self.device), lambda i, n=number: i == n, index.whole)
                if is_taken is not None:
                    self._compute(is_this, torch.logical_and, is_this.whole, is_taken.whole)
                outputs = run_case(number, is_this)
                if not number:
                    self._assign(results, outputs)
                for result, output in zip(results, outputs, strict=True) if number else ():
                    self._compute(result, torch.where, is_this.whole, output, result.whole)
        else:
            self._for_host.append(index)
            cases = [self._block(functools.partial(run_alone, number)) for number in range(len(branch.cases))]
            self._append(Choose(index, cases))

    def _loop(self, loop: Loop, names: _Names) -> None:
        own, counter, limit = dict(names), self._scalar(torch.int64, self.device), None
        carried = [self._define(carry.buffer, own) for carry in loop.carries]
        self._assign(carried, self._renamed([carry.first for carry in loop.carries], names))
        if loop.limit is not None:
            limit = self._compute(dataclasses.replace(counter), torch.clone, self._renamed(loop.limit, names))
        if loop.reverse and limit is not None:
            self._compute(counter, lambda steps: steps - 1, limit.whole)
        else:
            start = (loop.length or 0) - 1 if loop.reverse else 0
            self._compute(counter, lambda: torch.full((), start, device=self.device))
        stacks = [self._define(stack.stacked, names) for stack in loop.stacks]

        def one_step() -> None:
            for row in loop.rows:
                self._compute(self._define(row.buffer, own), _row_at, self._renamed(row.rows, names), counter.whole)
            self._steps(loop.body, own, None)
            for stacked, stack in zip(stacks, loop.stacks, strict=True):
                self._put_row(stacked, counter, self._renamed(stack.value, own))
            self._assign(carried, self._renamed([carry.next for carry in loop.carries], own))
            self._compute(counter, lambda i: i - 1 if loop.reverse else i + 1, counter.whole)

        outer_progress, self._progress = self._progress, []
        body = self._block(one_step)
        progress, self._progress = self._progress, outer_progress
        names.update(zip([carry.final for carry in loop.carries], carried, strict=True))
        condition = carried[0] if loop.is_conditional else None
        self._for_host += [buffer for buffer in (limit, condition) if buffer is not None]
        pieces = body[0].pieces if len(body) == 1 and isinstance(body[0], Launches) and condition is None else []
        count = MOST_PIECES // len(pieces) if pieces else 0
        if limit is None and loop.length is not None and loop.length <= count and not progress:
            self._append(Launches(pieces * loop.length))
        else:
            several = (Launches(pieces * count), count) if count > 1 else None
            self._append(Repeat(body, limit or loop.length, condition, progress, several))

    def _put_row(self, stacked: Buffer, counter: Buffer, value: View) -> None:
        def run(values: Values) -> None:
            values[stacked].index_put_((values[counter][None],), read(values, value)[None])

        self._actions.append(Action([stacked, counter, value.buffer], [], run, changes=[stacked]))


def _row_at(rows: Tensor, counter: Tensor) -> Tensor:
    return rows.index_select(0, counter[None])[0]


def _made_harmless(check: Invalid, x: Tensor) -> Tensor:
    return x.masked_fill(check.is_invalid, check.harmless) if x is check.argument else x
