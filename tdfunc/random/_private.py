"""The private names of torch that keyed random numbers use."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch

from tdfunc._torch import TorchDispatchMode, is_intercepted, running_transforms  # noqa: F401

#: The samplers behind `torch.distributions.Gamma` and `Dirichlet`, and the derivative of a gamma sample by its shape.
standard_gamma, sample_dirichlet = torch._standard_gamma, torch._sample_dirichlet
standard_gamma_grad = torch._standard_gamma_grad
#: The argument through which fractional pooling takes its random numbers.
POOLING_SAMPLES = "_random_samples"
#: `(weight, mode)` gives the fan that Kaiming's initialization divides by.
kaiming_fan = torch.nn.init._calculate_correct_fan


@contextlib.contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode`, except that it sets none of torch's process-wide flags, which overlapping threads would corrupt."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """A block that computes with real tensors, unseen by the transforms and tracers around it."""
    with contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_python_dispatch._disable_current_modes())
        stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
        # An operator's kernel runs with autograd and function modes switched off.
        nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
        autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)
        default = nothing.add(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._ForceDispatchKeyGuard(default, autocast))
        stack.enter_context(torch._C._EnableTorchFunction())
        yield


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call of an operator, defaults included, by name."""
    declared = op._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | kwargs


def running_checkpoints() -> list[tuple[Any, str]]:
    """For each running `torch.utils.checkpoint`, the object and attribute that hold what backward runs again."""
    module, frame, found = sys.modules.get("torch.utils.checkpoint"), sys._getframe(), []
    while module and frame.f_back:
        frame = frame.f_back
        if frame.f_code is module.CheckpointFunction.forward.__code__:
            found.append((frame.f_locals["ctx"], "run_function"))
        elif frame.f_globals is vars(module) and frame.f_code.co_name == "checkpoint" and "gen" in frame.f_locals:
            found.append((frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"))
    return found


def teach_inductor(op: Any, element: Callable[..., Any], dtype: torch.dtype) -> None:
    """If inductor is loaded, have it compute each element of the pointwise `op` as `element(its ops, *operands)`.

    Call this from the operator's fake kernel, which runs before each compilation.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return

    @lowering.register_lowering(op, broadcast=True, type_promotion_kind=None)
    def lower(*operands: Any) -> Any:
        pointwise = lowering.make_pointwise(functools.partial(element, lowering.ops), override_return_dtype=dtype)
        result = pointwise(*operands)
        result.realize()  # or each reader would compute it again
        return result


@contextlib.contextmanager
def suspended(mode: TorchDispatchMode) -> Iterator[None]:
    """A block that a dispatch mode does not slow down, provided that no other was opened after it."""
    is_innermost = _python_dispatch._get_current_dispatch_mode() is mode
    with _python_dispatch._pop_mode_temporarily() if is_innermost else contextlib.nullcontext():
        yield


#: What both of torch's `weight_norm` compute a weight with.
weight_norm = torch._weight_norm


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


#: The `autograd.Function` with which `torch.distributions.Dirichlet` samples, and the derivative that it uses.
DirichletFunction, dirichlet_grad = torch.distributions.dirichlet._Dirichlet, torch._dirichlet_grad
