"""Choosing how a graph runs: compiled for the CPU, captured as a CUDA graph, or replayed."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.cpu.build import CompilerError
from tdfunc.backends.cpu.decompositions import decompositions
from tdfunc.backends.cpu.program import NativeProgram
from tdfunc.errors import warn
from tdfunc.graph.replay import ReplayedProgram
from tdfunc.graph.steps import Backend, Buffer, Call, Graph, Loop, Program, Step, all_steps

#: A CUDA graph holds every kernel of every step of a loop, so one that would be longer is not captured.
_MOST_CAPTURED_KERNELS = 50_000


def _buffers(steps: Sequence[Step]) -> Iterator[Buffer]:
    for step in all_steps(steps):
        yield from step.results


def kernels_to_capture(steps: Sequence[Step]) -> float:
    """How many kernels these steps launch, or infinity if the host must read a value to know or to check it."""
    count = 0.0
    for step in steps:
        if isinstance(step, Call):
            count += 1 if step.results else math.inf
        elif (
            not isinstance(step, Loop)
            or step.length is None
            or getattr(step, "gate", None) is not None
            or step.is_conditional
            or step.limit
        ):
            return math.inf
        else:
            count += step.length * (1 + kernels_to_capture(step.body))
    return count


class _CapturedProgram:
    """A replay as one CUDA graph. That owns its inputs and outputs, so each call copies them in and out."""

    def __init__(self, replayed: Program) -> None:
        self._replayed, self._lock = replayed, threading.Lock()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 0

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._lock, _torch.plain_kernels(), torch.inference_mode(False), torch.no_grad():
            self._calls += 1
            if self._calls == 2:  # the first call has let libraries set themselves up, which cannot be captured
                self._capture(inputs)
            if self._graph is None:
                return self._replayed(inputs)
            torch.cuda.current_stream().wait_event(self._done)  # the last call may have been on another stream
            for own, x in zip(self._inputs, inputs, strict=True):
                own.copy_(x)
            self._graph.replay()
            outputs = [x.clone() for x in self._outputs]
            self._done.record()
            return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        self._inputs, self._done, graph = (
            [x.detach().clone() for x in inputs],
            torch.cuda.Event(),
            torch.cuda.CUDAGraph(),
        )
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = self._replayed(self._inputs)
            self._graph = graph
        except RuntimeError as error:
            warn(f"tdfunc.jit: this function cannot be captured as a CUDA graph, so it is replayed. {error}")


@functools.cache
def _warn_once(problem: str) -> None:
    warn(
        f"tdfunc.jit has no working C++ compiler, so it replays graphs, which is slower ({problem}). Install g++ or "
        "clang++, or name one in the variable CXX. To silence this, pass compile=False."
    )


def _devices(graph: Graph) -> set[torch.device]:
    return {buffer.device for buffer in [*graph.inputs, *_buffers(graph.steps)]}


def _native(graph: Graph) -> Program:
    if _devices(graph) <= {torch.device("cpu")}:
        try:
            return NativeProgram(graph)
        except CompilerError as error:
            _warn_once(str(error))
    return ReplayedProgram(graph)


def _captured(graph: Graph) -> Program:
    is_on_one_gpu = _devices(graph) == {torch.device("cuda", torch.cuda.current_device())}
    if is_on_one_gpu and kernels_to_capture(graph.steps) <= _MOST_CAPTURED_KERNELS:
        return _CapturedProgram(ReplayedProgram(graph))
    return ReplayedProgram(graph)


class NamedBackend(NamedTuple):
    """A way to run graphs."""

    build: Backend
    #: Gives, for some operations, a function that a trace records in their place.
    decompositions: Callable[[], Mapping[Any, Callable[..., Any]]] = dict
    #: The type of device on which it is the default.
    default_on: str | None = None


#: Every back end, by the name that `jit` takes.
BACKENDS = {
    "native": NamedBackend(_native, decompositions, default_on="cpu"),
    "captured": NamedBackend(_captured, default_on="cuda"),
    "replay": NamedBackend(ReplayedProgram),
}


def compiled(graph: Graph) -> Program:
    """Run a graph with the default back end of its device. Any other device decides over the CPU."""
    device = max({device.type for device in _devices(graph)} - {"cpu"}, default="cpu")
    return next((each for each in BACKENDS.values() if each.default_on == device), BACKENDS["replay"]).build(graph)
