"""Private names: dispatch modes, operators and fake tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.autograd import forward_ad

from tdfunc._torch.functorch import is_transformed
from tdfunc._torch.lookup import private

V = TypeVar("V")

pyfunctorch = private("torch._functorch.pyfunctorch", "tdfunc.jit")
_python_dispatch = private("torch.utils._python_dispatch", "tdfunc.jit")
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode", "tdfunc.jit")

# Blocks in which one of torch's ways to intercept operations is off, or on again.
without_transforms = private("torch._C:_DisableFuncTorch", "tdfunc.jit")
without_function_modes = private("torch._C:DisableTorchFunction", "tdfunc.jit")
with_function_modes = private("torch._C:_EnableTorchFunction", "tdfunc.jit")
without_autocast = private("torch._C:_DisableAutocast", "tdfunc.jit")


def is_intercepted() -> bool:
    """Whether something must see each of torch's operations here: a transform, a tracer or a dispatch mode."""
    if is_transformed() or forward_ad._current_level >= 0 or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and not all(
        getattr(mode, "transparent_to_jit", False) for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


def global_modes() -> tuple[object, ...]:
    """The settings of torch that change what the same code computes."""
    modes: tuple[object, ...] = torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_anomaly_enabled()
    if torch._C._is_any_autocast_enabled():
        kinds = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
        modes += tuple([(kind, torch.get_autocast_dtype(kind)) for kind in kinds])
    if torch._C._len_torch_function_stack():
        modes += (torch.get_default_device(), *map(type, torch.overrides._get_current_function_mode_stack()))
    return modes


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """A block whose operations go straight to their kernels, unseen by autograd, autocast and any mode."""
    with without_function_modes(), without_autocast(), torch.no_grad(), _python_dispatch._disable_current_modes():
        yield


def schema_of(op: Any) -> Any:
    """The declared arguments and results of one of torch's operations."""
    return op._schema


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether an operation is only a short way to call others. A mode sees these when autograd is off."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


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


@contextlib.contextmanager
def suspended(mode: TorchDispatchMode) -> Iterator[None]:
    """A block that a dispatch mode does not slow down, provided that no other was opened after it."""
    is_innermost = _python_dispatch._get_current_dispatch_mode() is mode
    with _python_dispatch._pop_mode_temporarily() if is_innermost else contextlib.nullcontext():
        yield


def call_without(mode: torch.overrides.TorchFunctionMode, fn: Callable[..., V], /, *args: Any, **kwargs: Any) -> V:
    """Call `fn` so that a function mode does not slow it down, provided that no other was opened after that."""
    if torch.overrides._get_current_function_mode() is not mode:
        return fn(*args, **kwargs)
    torch._C._pop_torch_function_stack()
    try:
        return fn(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def is_open(kind: type) -> bool:
    """Whether a function mode of this class sees the calls that are made here."""
    return any(isinstance(mode, kind) for mode in torch.overrides._get_current_function_mode_stack())
