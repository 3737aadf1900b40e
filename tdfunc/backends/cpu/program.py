"""Running a compiled graph."""

import ctypes
import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.backends.cpu.build import load_library
from tdfunc.backends.cpu.lowering import lower
from tdfunc.backends.cpu.source import Source
from tdfunc.graph import operations, replay
from tdfunc.graph.steps import Buffer, Call, Graph, View, contiguous_strides

_CALL_PYTHON = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
_address = Tensor.data_ptr
#: A workspace up to this size is kept for the next call, since fresh memory is slow to touch.
_LARGEST_KEPT_WORKSPACE = 1 << 28
#: The error for each `Failure` in scalars.h.
_FAILURES = {
    1: (IndexError, "an index is out of range"),
    2: (RuntimeError, "an integer was divided by zero"),
    4: (ValueError, operations.FAILED_CHECK),
}


def _tensor_at(address: int, buffer: Buffer) -> Tensor:
    """The memory at an address as a tensor with the layout of `buffer`. It is not copied."""
    size = math.prod(buffer.shape) * buffer.dtype.itemsize
    if not size:
        return replay.allocate(buffer)
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=buffer.dtype)
    return flat.as_strided(buffer.shape, buffer.strides)


def _run_in_torch(step: Call, addresses: Any) -> None:
    """Run a step on the buffers whose addresses follow the first, and fill its results, whose addresses come last."""
    remaining = (addresses[i] for i in itertools.count(1))

    def read(view: View) -> Tensor:
        return replay.view_of(_tensor_at(next(remaining), view.buffer), view)

    for buffer, tensor in zip(step.results, replay.call(step, read), strict=True):
        _tensor_at(next(remaining), buffer).copy_(tensor)


class _Caller:
    """What compiled code calls to reach Python. An exception cannot pass through C++, so it waits here."""

    def __init__(self, steps: list[Call]) -> None:
        self.errors = errors = dict[int, BaseException]()

        def call_python(number: int, addresses: Any) -> None:
            try:
                if number >= 0:
                    _run_in_torch(steps[number], addresses)
                addresses[0] = 1
            except BaseException as error:
                errors[threading.get_ident()] = error

        self.pointer = _CALL_PYTHON(call_python)


class Explanation(NamedTuple):
    """What compiling a graph would give."""

    source: str
    kernels: int
    #: The steps that are left to torch. Callbacks and other effects are not among them.
    fallbacks: list[Call]
    workspace_bytes: int


def explain(graph: Graph) -> Explanation:
    """What compiling a graph would give. No compiler runs."""
    source = Source(lower(graph))
    fallbacks = [call.step for call in source.torch_calls if not isinstance(call.step.op, operations.Effect)]
    return Explanation(source.text, len(source.origins), fallbacks, source.workspace_size)


class NativeProgram:
    """A graph of CPU tensors as a compiled function. Threads may share it, and it releases the GIL."""

    def __init__(self, graph: Graph) -> None:
        source = Source(lower(graph))
        self._run: Callable[..., int] = load_library(source.text).run
        self._origins, self._workspace_size = source.origins, source.workspace_size
        self._caller = _Caller([call.step for call in source.torch_calls])
        if source.torch_calls:
            self._run = _torch.plain_kernels()(self._run)
        self._pack = struct.Struct(f"{len(graph.inputs) + len(graph.outputs)}P").pack
        self._layouts = [(view.shape, contiguous_strides(view.shape), view.dtype) for view in graph.outputs]
        self._workspaces: list[tuple[Tensor, ctypes.c_void_p]] = []

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, for inputs that are `as_input`."""
        outputs = list(itertools.starmap(_torch.empty_on_cpu, self._layouts))
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            memory = torch.empty(self._workspace_size, dtype=torch.uint8, device="cpu")
            workspace = memory, ctypes.c_void_p(memory.data_ptr())
        addresses = self._pack(*map(_address, inputs), *map(_address, outputs))
        status = self._run(addresses, workspace[1], torch.get_num_threads(), self._caller.pointer)
        if self._workspace_size <= _LARGEST_KEPT_WORKSPACE:
            self._workspaces.append(workspace)
        if status:
            self._raise(status)
        return outputs

    def _raise(self, status: int) -> NoReturn:
        if status < 0:  # with no error noted, the signal came before `call_python` could catch it
            raise self._caller.errors.pop(threading.get_ident(), KeyboardInterrupt())
        kind, problem = next(failure for bit, failure in _FAILURES.items() if status & bit)
        raise kind(f"{problem}, inside tdfunc.jit at {self._origins[status // 8]}")
