"""Carrying out a schedule."""

import collections
import contextlib
import functools
import importlib.util
import math
import time
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.device import capture
from tdfunc.backends.device.pieces import Values, read
from tdfunc.backends.device.schedule import Choose, Instruction, Launches, OnHost, Repeat, Schedule
from tdfunc.errors import warn
from tdfunc.graph import replay
from tdfunc.graph.steps import Buffer, Call, Graph, Program, all_steps

_SECONDS_BETWEEN_UPDATES = 0.1
#: The machines that ran last. Any other gives up its memory and its captures, so they do not pile up with signatures.
_recent_machines: collections.deque["_Machine"] = collections.deque(maxlen=16)


def inductor_program(graph: Graph) -> Program:
    """The back end. CPU tensors beside those of one other device move to that one. With more, the graph is replayed."""
    buffers = [*graph.inputs, *[result for step in all_steps(graph.steps) for result in step.results]]
    devices = {buffer.device for buffer in buffers} - {torch.device("cpu")} or {torch.device("cpu")}
    if len(devices) > 1 or torch.device("meta") in devices:
        return replay.ReplayedProgram(graph)
    return DeviceProgram(graph, device := devices.pop(), compiles=_can_compile_for(device.type))


@functools.cache
def _can_compile_for(device_type: str) -> bool:
    if device_type not in ("cuda", "xpu") or importlib.util.find_spec("triton") is not None:
        return True
    warn("tdfunc.jit needs Triton to fuse kernels on a GPU, so it replays torch's. Install the package triton.")
    return False


class DeviceProgram:
    """A graph as a function of tensors on one device. Threads may share it."""

    def __init__(self, graph: Graph, device: torch.device, compiles: bool) -> None:
        self.schedule, self._compiles = Schedule(graph, device), compiles
        self._idle: list[weakref.ref[_Machine]] = []

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        device = self.schedule.device
        cuda = capture.cuda_for(device)
        with _torch.plain_kernels(), torch.inference_mode(False), torch.no_grad():
            with contextlib.nullcontext() if cuda is None else cuda.device(device):
                if cuda is None or cuda.is_current_stream_capturing():  # the user's own capture takes the launches
                    return _Machine(self.schedule, self._compiles, captures=False).run(inputs)
                machine = self._idle_machine() or _Machine(self.schedule, self._compiles, captures=True)
                try:
                    return machine.run(inputs)
                finally:
                    self._idle.append(weakref.ref(machine))
                    with contextlib.suppress(ValueError):
                        _recent_machines.remove(machine)
                    _recent_machines.append(machine)

    def _idle_machine(self) -> "_Machine | None":
        with contextlib.suppress(IndexError):
            while (machine := self._idle.pop()()) is None:
                pass
            return machine
        return None


class _Machine:
    """The memory for one call at a time, and the CUDA graphs that hold its addresses."""

    def __init__(self, schedule: Schedule, compiles: bool, captures: bool) -> None:
        self.schedule, self.compiles, self.captures = schedule, compiles, captures
        self.cuda = capture.cuda_for(schedule.device)
        own = schedule.buffers.keys() - set(schedule.inputs)
        self.memory: Values = {buffer: self._allocate(buffer) for buffer in own}
        #: Where each input lay in the last call. One that has moved is copied from then on, and has `None`.
        self._addresses: dict[Buffer, int | None] = {}
        self._captured: dict[Launches, capture.Captured] = {}
        if captures:
            self._pool, self._done = self.cuda.graph_pool_handle(), self.cuda.Event()

    def _allocate(self, buffer: Buffer) -> Tensor:
        return torch.empty(buffer.shape, dtype=buffer.dtype, device=self.schedule.device)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self.captures:  # the last call may have been on another stream
            self.cuda.current_stream(self.schedule.device).wait_event(self._done)
        try:
            for buffer, x in zip(self.schedule.inputs, inputs, strict=True):
                self._take_input(buffer, x.detach())
            self.memory[self.schedule.failure].zero_()
            self._carry_out(self.schedule.instructions)
            outputs = [
                read(self.memory, view).to(view.buffer.device, copy=True, memory_format=torch.contiguous_format)
                for view in self.schedule.outputs
            ]
            self._raise_any_failure()
            return outputs
        finally:
            for buffer, address in self._addresses.items():
                if address is not None:  # it is the caller's
                    self.memory.pop(buffer, None)
            if self.captures:
                self._done.record()

    def _take_input(self, buffer: Buffer, x: Tensor) -> None:
        """Read an input where it lies for as long as it stays there, as closed-over data does."""
        is_usable = x.device == self.schedule.device and x.is_contiguous()
        if is_usable and self._addresses.setdefault(buffer, x.data_ptr()) == x.data_ptr():
            self.memory[buffer] = x
            return
        if self._addresses.get(buffer, 0) is not None:
            self._addresses[buffer], self.memory[buffer] = None, self._allocate(buffer)
            for launches in [each for each in self._captured if any([buffer in p.inputs for p in each.pieces])]:
                del self._captured[launches]
                self._pool = self.cuda.graph_pool_handle()  # a pool ends with the last graph that uses it
        self.memory[buffer].copy_(x)

    def _carry_out(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Launches():
                    self._launch(instruction)
                case OnHost(step):
                    self._raise_any_failure()
                    self._call(step)
                case Choose(index, cases):
                    self._carry_out(cases[self._wait_for(index)])
                case Repeat():
                    self._repeat(instruction)

    def _launch(self, launches: Launches) -> None:
        if launches in self._captured:
            return self._captured[launches]()
        memory, compiles = self.memory, self.compiles

        def launch() -> None:
            for piece in launches.pieces:
                piece.launch(memory, compiles)

        if not self.captures:
            return launch()
        changed = [memory[buffer] for buffer in {buffer for piece in launches.pieces for buffer in piece.changes}]
        self._captured[launches] = capture.Captured(launch, changed, self.schedule.device, self._pool)
        self._captured[launches]()

    def _repeat(self, loop: Repeat) -> None:
        length = self._wait_for(loop.length) if isinstance(loop.length, Buffer) else loop.length
        left, next_update = math.inf if length is None else length, 0.0
        while left and (loop.condition is None or self._wait_for(loop.condition)):
            if loop.several is not None and left >= loop.several[1] and (next_update or not loop.progress):
                self._launch(loop.several[0])
                left -= loop.several[1]
            else:
                self._carry_out(loop.body)
                left -= 1
            if loop.progress and (not left or time.monotonic() > next_update):
                self._raise_any_failure()
                for step in loop.progress:
                    self._call(step)
                next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES

    def _call(self, step: Call) -> None:
        results = replay.call(step, lambda view: read(self.memory, view).to(view.buffer.device))
        for buffer, x in zip(step.results, results, strict=False):
            self.memory[buffer].copy_(x)

    def _wait_for(self, buffer: Buffer) -> int:
        """The value of a buffer without dims. After a failure it means nothing, so then this raises."""
        if self.cuda is not None and self.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "tdfunc.jit: this function cannot run inside your own CUDA graph capture, since the host must read a "
                "check, an index or a condition. Call it outside; it captures its own graphs."
            )
        value, failure = torch.stack([self.memory[buffer].long(), self.memory[self.schedule.failure]]).tolist()
        if failure:
            report = self.schedule.reports[failure]
            if not isinstance(report, Call):
                raise report[0](report[1])
            self._call(report)
            raise RuntimeError(f"a check failed, inside tdfunc.jit at {report.origin}")
        return value

    def _raise_any_failure(self) -> None:
        if self.schedule.reports:
            self._wait_for(self.schedule.failure)
