"""Building a graph's C++ into a shared library, and running that."""

import concurrent.futures
import ctypes
import functools
import hashlib
import itertools
import math
import os
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.cpu import passes
from tdfunc.backends.cpu.lowering import lower
from tdfunc.backends.cpu.members import in_shares
from tdfunc.backends.cpu.source import Source
from tdfunc.backends.cpu.statements import Lowered
from tdfunc.graph import operations, replay
from tdfunc.graph.steps import Buffer, Call, Graph, View, contiguous_strides

# Building

#: After so many seconds, a compiler that is still working says so.
_PATIENCE = 10


class CompilerError(RuntimeError):
    """There is no C++ compiler, or it does not work."""


def _compiler() -> str:
    """The one that `torch.compile` would use. If that is only torch's default and is missing, another will do."""
    named = _torch.cpp_compiler()
    return next(filter(shutil.which, [named, "g++", "clang++", "c++"]), named) if named in ("g++", "clang++") else named


def _output_of(command: list[str], text: str = "") -> str:
    try:
        return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line]
        raise CompilerError(f"{command[0]} failed: {(lines or [error.stderr])[0][:300]}") from None


@functools.cache
def _command(compiler: str) -> tuple[list[str], str]:
    """A compiler with its flags, and the macros that it predefines, which tell its version and the processor."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    command = [compiler, *(["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"])]
    macros = "".join(sorted(_output_of([*command, "-x", "c++", "-dM", "-E", "-"]).splitlines()))
    # No flag may change a result: floats are rounded after every operation, and integers wrap around, as in torch.
    exact = "-ffp-contract=off -fwrapv -fno-math-errno -fno-trapping-math -fno-builtin -fno-strict-aliasing"
    speed = "-O2 -fopenmp-simd -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -pipe"
    # Only the marked loops are vectorized. In straight code, g++ 12 takes a true comparison for -1 instead of 1.
    speed += " -fno-tree-vectorize -fno-tree-slp-vectorize"
    if "__clang__" not in macros:  # these passes move work into branches, which stops a loop from being vectorized
        speed += " -fno-thread-jumps -fno-tree-pre -fno-tree-sink -fno-code-hoisting"
    return [*command, "-std=c++17", "-w", "-fPIC", *exact.split(), *speed.split()], macros


def _compile(command: list[str], files: list[str], library: str) -> None:
    """Compile the files at the same time, and link them."""
    objects, start = [f"{library}.{i}.o" for i in range(len(files))], time.monotonic()
    commands = [[*command, "-c", "-x", "c++", "-", "-o", each] for each in objects]
    with concurrent.futures.ThreadPoolExecutor(len(files)) as pool:
        jobs = list(map(functools.partial(pool.submit, _output_of), commands, files))
        while concurrent.futures.wait(jobs, _PATIENCE).not_done:
            print(f"tdfunc.jit: still compiling a large function ({time.monotonic() - start:.0f} s)", file=sys.stderr)
    for job in jobs:
        job.result()
    _output_of([command[0], "-shared", *objects, "-o", library, "-lm"])


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _library(source: Source) -> ctypes.PyDLL:
    """A program, compiled or found in the cache. A library ends with a digest of itself, which shows any damage."""
    try:
        command, macros = _command(_compiler())
        name = _digest(repr([str(source), command[1:], macros]).encode()).decode()[:40]
        library = Path(_torch.compiler_cache_folder(), "tdfunc", f"{name}.so")
        content = library.read_bytes() if library.exists() else b""
        if content[-64:] != _digest(content[:-64]):
            library.parent.mkdir(parents=True, exist_ok=True)
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # so that nobody loads half a file
                draft = Path(folder, library.name)
                _compile(command, source.files(min(cores, 16, 1 + int(source.time_to_compile / 0.2))), str(draft))
                draft.write_bytes((content := draft.read_bytes()) + _digest(content))
                draft.replace(library)
        return ctypes.PyDLL(str(library))
    except OSError as error:
        raise CompilerError(str(error)) from None


# Running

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
    lowered = passes.without_copies(lower(graph))
    return passes.fused(in_shares(lowered, threads) if with_shares else lowered)


class _Build:
    """A graph, compiled for one number of threads."""

    def __init__(self, graph: Graph, threads: int, with_shares: bool = True) -> None:
        source = Source(_finished(graph, threads, with_shares), threads)
        steps = [call.step for call in source.torch_calls]
        self.failures, self.workspace_size, self.host = source.failures, source.workspace_size, _host()
        self.python = ctypes.py_object(lambda number, table: _run_in_torch(steps[number], table))
        self.run: Callable[..., int] = _library(source).run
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
