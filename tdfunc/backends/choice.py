"""The back ends by name, and which of them runs a graph by default. To add one, add a line to `BACKENDS`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tdfunc.backends.cpu.building import CompilerError
from tdfunc.backends.cpu.decompositions import decompositions
from tdfunc.backends.cpu.program import NativeProgram
from tdfunc.backends.device.machine import inductor_program
from tdfunc.errors import warn
from tdfunc.graph.replay import ReplayedProgram
from tdfunc.graph.steps import Backend, Graph, Program, all_steps


def _device_type(graph: Graph) -> str:
    """Any other device decides over the CPU."""
    buffers = [*graph.inputs, *[result for step in all_steps(graph.steps) for result in step.results]]
    return max({buffer.device.type for buffer in buffers} - {"cpu"}, default="cpu")


@functools.cache
def _warn_once(problem: str) -> None:
    warn(
        f"tdfunc.jit has no working C++ compiler, so it replays graphs, which is slower ({problem}). Install g++ or "
        "clang++, or name one in the variable CXX. To silence this, pass compile=False."
    )


def _native(graph: Graph) -> Program:
    if (device := _device_type(graph)) != "cpu":
        raise ValueError(
            f'tdfunc.jit: backend="native" compiles for the CPU, but the function has tensors on {device}. Leave out '
            '`backend`, or pass backend="inductor".'
        )
    try:
        return NativeProgram(graph)
    except CompilerError as error:
        _warn_once(str(error))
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
    "inductor": NamedBackend(inductor_program, default_on="cuda"),
    "replay": NamedBackend(ReplayedProgram),
}


def compiled(graph: Graph) -> Program:
    """Run a graph with the default back end of its device."""
    device = _device_type(graph)
    return next((each for each in BACKENDS.values() if each.default_on == device), BACKENDS["replay"]).build(graph)
