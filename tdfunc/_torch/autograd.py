"""Private names: saved tensors and torch's checkpoints."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def saving_with(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """`saved_tensors_hooks`, even inside `grad`, which forbids them because most know nothing of its wrappers."""
    refusal = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    ignored = torch._C._autograd._saved_tensors_hooks_set_tracing(False)  # see `ignoring_new_saved_tensors_hooks`
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(ignored)
        if refusal is not None:
            torch._C._autograd._saved_tensors_hooks_disable(refusal, False)


_CHECKPOINT_RUNNERS = ("checkpoint", "_checkpoint_impl")  # up to torch 2.13, and after it


def running_checkpoints() -> list[tuple[Any, str]]:
    """For each running `torch.utils.checkpoint`, the object and attribute that hold what backward runs again."""
    module, frame, found = sys.modules.get("torch.utils.checkpoint"), sys._getframe(), []
    while module and frame.f_back:
        frame = frame.f_back
        if frame.f_code is module.CheckpointFunction.forward.__code__:
            found.append((frame.f_locals["ctx"], "run_function"))
        elif (
            frame.f_globals is vars(module) and frame.f_code.co_name in _CHECKPOINT_RUNNERS and "gen" in frame.f_locals
        ):
            found.append((frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"))
    return found


#: The `autograd.Function` in `torch.utils.checkpoint` with which older versions of torch save a checkpoint's inputs.
CHECKPOINT_INPUT_SAVER = "_NoopSaveInputs"


@contextlib.contextmanager
def ignoring_new_saved_tensors_hooks() -> Iterator[None]:
    """A block in which saved-tensor hooks may be opened, even inside `grad`, and never run. Outer ones still do."""
    autograd = torch._C._autograd
    if autograd._top_saved_tensors_default_hooks(True) is not None:
        yield
        return
    refusal = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    ignored = autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        autograd._saved_tensors_hooks_set_tracing(ignored)
        if refusal is not None:
            autograd._saved_tensors_hooks_disable(refusal)
