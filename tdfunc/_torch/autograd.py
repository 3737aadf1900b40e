"""Private names: autograd's graph, its levels under transforms, saved tensors and checkpoints."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tdfunc._torch.lookup import private

_NEEDED_BY = "a gradient through control flow"
_SingleLevelFunction = private("torch.autograd.function:_SingleLevelFunction", _NEEDED_BY)
_allowing_single_level = private("torch._functorch.utils:enable_single_level_autograd_function", _NEEDED_BY)
_innermost_transform = private("torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter", _NEEDED_BY)
_innermost_level = private("torch._C._functorch:maybe_current_level", _NEEDED_BY)
_run_backward = private("torch.autograd.graph:_engine_run_backward", _NEEDED_BY)
#: The node whose backward pass is running, or `None`.
running_node = private("torch._C:_current_autograd_node", "tdfunc.jit")
#: The number that this thread's next node will get.
next_node_number = private("torch._C._autograd:_get_sequence_nr", "tdfunc.jit")
#: Stops the program, on any device, unless a tensor with one element is true. `torch.compile` can trace it.
assert_on_device = private("torch:_assert_async", "a check under torch.compile")


def node_number(node: Any) -> int:
    """When a node was made, as `next_node_number` counts."""
    return node._sequence_nr()


def pull_back(outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """`torch.autograd.grad` that keeps the graph and allows unused inputs. That imports SymPy to compare shapes."""
    options = True, torch.is_grad_enabled(), tuple(inputs), True
    return list(_run_backward(tuple(outputs), tuple(gradients), *options, accumulate_grad=False))


def is_forward_mode() -> bool:
    """Whether tensors may have tangents here."""
    return forward_ad._current_level >= 0


def with_tangents() -> contextlib.AbstractContextManager[None]:
    """A block whose operations compute tangents."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextlib.contextmanager
def only_up_to(level: int) -> Iterator[None]:
    """A block that runs outside the transforms whose level is higher."""
    with contextlib.ExitStack() as stack:
        while (_innermost_level() or 0) > level:
            stack.enter_context(_innermost_transform().lower())
        yield


#: Takes the saved tensors, whether each operand needs a gradient, and the results' gradients. Gives the operands'.
Backward = Callable[[Sequence[Tensor], Sequence[bool], Sequence[Tensor | None]], Sequence[Tensor | None]]


class _Attached(_SingleLevelFunction):  # type: ignore[valid-type,misc]
    @staticmethod
    def forward(ctx: Any, link: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        results, constant, saved, ctx.backward_pass = link
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.backward_pass(ctx.saved_tensors, ctx.needs_input_grad[1:], gradients)


def attach_backward(
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    is_tracked: Sequence[bool],
    saved: Sequence[Tensor],
    backward: Backward,
) -> list[Tensor]:
    """Give some new tensors a backward pass, at the innermost level of differentiation and at no other."""
    constant = [x for x, tracked in zip(results, is_tracked, strict=True) if not tracked]
    with _allowing_single_level():
        return list(_Attached.apply((results, constant, saved, backward), *operands))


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


def is_recomputing() -> bool:
    """Whether this code runs for the second time, in the backward pass of a `torch.utils.checkpoint`."""
    frame = sys._getframe()
    while running_node() is not None and frame.f_back and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
        is_torchs = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_torchs and frame.f_code.co_name in ("recompute_fn", "backward"):
            return True
    return False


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
