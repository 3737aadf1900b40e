"""Launches as CUDA graphs. A capture is trusted only once it has given what the launches give without it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.errors import warn

#: CUDA lets a process make one capture at a time.
_capturing = threading.Lock()


def cuda_for(device: torch.device) -> Any:
    """`torch.cuda`, or `None` for a device without CUDA graphs."""
    return torch.cuda if device.type == "cuda" else None


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Equal, but for the order in which a GPU's atomic additions round."""
    if not (found.is_floating_point() or found.is_complex()) or not found.numel():
        return torch.equal(found, expected)
    tolerance = torch.finfo(found.dtype).eps ** 0.5
    scale = float(expected.abs().nan_to_num(0, 0).max())
    return torch.allclose(found, expected, tolerance, tolerance * scale, equal_nan=True)


class Captured:
    """Launches whose tensors keep their addresses. The first call runs them, and the second captures them too.

    Args:
        launch: Launches the kernels.
        changed: All tensors that it writes into.
        device: Where they are.
        pool: The memory for values in between. Captures that share one must never run at the same time.
    """

    def __init__(self, launch: Callable[[], None], changed: Sequence[Tensor], device: torch.device, pool: Any) -> None:
        self._launch, self._changed, self._gpu, self._pool = launch, changed, device, pool
        self._cuda = cuda_for(device)
        self._is_warm = False
        self._replay: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._replay is not None:
            self._replay()
        elif self._is_warm:
            self._replay = self._run_and_capture()
        else:  # compiling, and libraries that set themselves up, cannot be captured
            self._launch()
            self._is_warm = True

    @contextlib.contextmanager
    def _on_a_new_stream(self) -> Iterator[None]:
        """The default stream cannot be captured. Whatever happens in the block, the caller's is current afterwards."""
        ours, theirs = self._cuda.Stream(self._gpu), self._cuda.current_stream(self._gpu)
        ours.wait_stream(theirs)
        try:
            with self._cuda.stream(ours):
                yield
        finally:
            theirs.wait_stream(ours)

    def _state(self) -> tuple[list[Tensor], Tensor]:
        return [x.clone() for x in self._changed], self._cuda.get_rng_state(self._gpu)

    def _restore(self, values: Sequence[Tensor], generator: Tensor) -> None:
        for x, value in zip(self._changed, values, strict=True):
            x.copy_(value)
        self._cuda.set_rng_state(generator, self._gpu)

    def _run_and_capture(self) -> Callable[[], None]:
        """Have the effect of one run. Returns what to call for the next."""
        with _capturing, self._on_a_new_stream():
            before = self._state()
            self._launch()
            after = self._state()
            try:
                graph = self._capture()
                self._restore(*before)
                graph.replay()
                problem = "" if all(map(_agree, self._changed, after[0])) else "its replay gave other values"
            except RuntimeError as error:
                problem = str(error).partition("\n")[0]
            self._restore(*after)
        if problem:
            warn(f"tdfunc.jit: a part of this function runs without a CUDA graph, which is slower, since {problem}.")
        return self._launch if problem else graph.replay

    def _capture(self) -> Any:
        graph = self._cuda.CUDAGraph()
        self._cuda.current_stream(self._gpu).synchronize()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            self._launch()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it only says that the capture has failed
                graph.capture_end()
            raise
        graph.capture_end()
        return graph
