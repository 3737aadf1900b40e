"""A graph as a function: putting the passes together, and running what they have built."""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.cpu import passes
from tdfunc.backends.cpu.building import library
from tdfunc.backends.cpu.lowering import lower
from tdfunc.backends.cpu.members import in_shares
from tdfunc.backends.cpu.simplifying import simplified
from tdfunc.backends.cpu.source import Source
from tdfunc.backends.cpu.statements import Lowered
from tdfunc.graph import operations, replay
from tdfunc.graph.steps import Buffer, Call, Graph, View, contiguous_strides

#: `td::FAILED_IN_SHARE`.
_FAILED_IN_SHARE = -2
#: A workspace up to this size is kept for the next call of any function, since fresh memory is slow to touch.
_LARGEST_KEPT_WORKSPACE, _MOST_KEPT_WORKSPACES = 1 << 28, 4
_address = Tensor.data_ptr


@functools.cache
def _host() -> "ctypes.Array[ctypes.c_void_p]":
    """`td::Host`. It has no functions for threads where torch was built without OpenMP."""
    python = ["PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyObject_CallFunction", "Py_DecRef"]
    functions = [getattr(ctypes.pythonapi, name) for name in python]
    threads = ["GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"]
    functions += [getattr(_torch.torch_library(), name, None) for name in threads]
    return (ctypes.c_void_p * len(functions))(*[ctypes.cast(each, ctypes.c_void_p) for each in functions])


def _usable(threads: int) -> int:
    return threads if all(_host()) else 1


class _Workspace(NamedTuple):
    size: int
    address: ctypes.c_void_p
    memory: Tensor


_idle_workspaces: list[_Workspace] = []


def _take_workspace(size: int) -> _Workspace:
    try:
        if (workspace := _idle_workspaces.pop()).size >= size:
            return workspace
        del workspace  # before a larger one is made
    except IndexError:
        pass
    memory = _torch.empty_on_cpu((size,), (1,), torch.uint8)
    return _Workspace(size, ctypes.c_void_p(memory.data_ptr()), memory)


def _tensor_at(address: int, buffer: Buffer) -> Tensor:
    """The memory at an address as a tensor with the layout of `buffer`. It is not copied."""
    size = math.prod(buffer.shape) * buffer.dtype.itemsize
    if not size:
        return replay.allocate(buffer)
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=buffer.dtype)
    return flat.as_strided(buffer.shape, buffer.strides)


def _run_in_torch(step: Call, table: int) -> None:
    """Run a step, given a table with the addresses of the buffers that it reads and then of those that it fills."""
    addresses = ctypes.cast(table, ctypes.POINTER(ctypes.c_size_t))
    remaining = (addresses[i] for i in itertools.count())

    def read(view: View) -> Tensor:
        return replay.view_of(_tensor_at(next(remaining), view.buffer), view)

    for buffer, tensor in zip(step.results, replay.call(step, read), strict=True):
        _tensor_at(next(remaining), buffer).copy_(tensor)


def _finished(graph: Graph, threads: int, with_shares: bool = True) -> Lowered:
    lowered = passes.without_copies(lower(simplified(graph)))
    return passes.fused(in_shares(lowered, threads) if with_shares else lowered)


class _Build:
    """A graph, compiled for one number of threads."""

    def __init__(self, graph: Graph, threads: int, with_shares: bool = True) -> None:
        source = Source(_finished(graph, threads, with_shares), threads)
        steps = [call.step for call in source.torch_calls]
        self.failures, self.workspace_size, self.host = source.failures, source.workspace_size, _host()
        self.python = ctypes.py_object(lambda number, table: _run_in_torch(steps[number], table))
        self.run: Callable[..., int] = library(source.files, source.time_to_compile).run
        if steps:
            self.run = _torch.plain_kernels()(self.run)


class NativeProgram:
    """A graph of CPU tensors as a compiled function. Threads may share it, and it releases the GIL."""

    def __init__(self, graph: Graph) -> None:
        self._graph, threads = graph, torch.get_num_threads()
        self._builds = {threads: _Build(graph, _usable(threads))}
        self._pack = struct.Struct(f"{len(graph.inputs) + len(graph.outputs)}P").pack
        self._layouts = [(view.shape, contiguous_strides(view.shape), view.dtype) for view in graph.outputs]

    @functools.cached_property
    def _without_shares(self) -> _Build:
        return _Build(self._graph, 1, with_shares=False)

    def __call__(self, inputs: Sequence[Tensor], build: _Build | None = None) -> list[Tensor]:
        """The outputs, for inputs that are laid out as the graph's."""
        if build is None and (build := self._builds.get(threads := torch.get_num_threads())) is None:
            build = self._builds[threads] = _Build(self._graph, _usable(threads))
        outputs = list(itertools.starmap(_torch.empty_on_cpu, self._layouts))
        workspace = _take_workspace(build.workspace_size)
        addresses = self._pack(*map(_address, inputs), *map(_address, outputs))
        status = build.run(addresses, workspace.address, build.host, build.python)
        if workspace.size <= _LARGEST_KEPT_WORKSPACE and len(_idle_workspaces) < _MOST_KEPT_WORKSPACES:
            _idle_workspaces.append(workspace)
        if status == _FAILED_IN_SHARE:
            return self(inputs, self._without_shares)
        if status:
            error, problem, origin = build.failures[status - 1]
            raise error(f"{problem}, inside tdfunc.jit at {origin}")
        return outputs


class Explanation(NamedTuple):
    """What compiling a graph would give."""

    source: str
    kernels: int
    #: The steps that are left to torch. Callbacks and other effects are not among them.
    fallbacks: list[Call]
    workspace_bytes: int
    #: The statements, whose `str` also shows how members are shared among threads.
    lowered: Lowered


def explain(graph: Graph) -> Explanation:
    """What compiling a graph would give, for torch's present number of threads. No compiler runs."""
    threads = _usable(torch.get_num_threads())
    source = Source(lowered := _finished(graph, threads), threads)
    fallbacks = [call.step for call in source.torch_calls if not isinstance(call.step.op, operations.Effect)]
    return Explanation(str(source), source.kernels, fallbacks, source.workspace_size, lowered)
