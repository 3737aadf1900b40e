"""Running code with stand-ins for some of torch's functions."""

import threading
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tdfunc import _torch

StandIns: TypeAlias = Mapping[Any, Callable[..., Any]]


def _no_override(*args: object) -> bool:
    return False


def body_of(fn: Any) -> Callable[..., Any]:
    """A copy of a function of `torch.nn.functional` that runs its code, where the original calls the function mode.

    A mode is off inside the function that it intercepts. To see the calls in there, it reopens itself and runs this.
    """
    checks = {name: _no_override for name in fn.__globals__ if name.startswith("has_torch_function")}
    return FunctionType(fn.__code__, fn.__globals__ | checks, fn.__name__, fn.__defaults__, fn.__closure__)


_attention_body = body_of(functional.multi_head_attention_forward)


class Rerouted(TorchFunctionMode):
    """Calls stand-ins for torch's functions, also inside multi-head attention, unless torch.compile is tracing."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.multi_head_attention_forward and not torch.compiler.is_compiling():
            with self:
                return _attention_body(*args, **(kwargs or {}))
        return self.stand_ins.get(func, func)(*args, **(kwargs or {}))


class ReroutedFunction:
    """A block in which an `autograd.Function` that lacks rules for transforms calls a stand-in under them.

    Such a function raises before any mode is asked. So while any thread is in the block, its class has another `apply`,
    which is torch's own outside transforms. Make only one of these for a class.
    """

    def __init__(self, function_class: Any, stand_in: Callable[..., Any]) -> None:
        def apply(cls: Any, *args: Any) -> Any:
            parent: Any = super(function_class, cls)
            return stand_in(*args) if _torch.is_transformed() else parent.apply(*args)

        self._class, self._apply = function_class, classmethod(apply)
        self._lock, self._open_blocks = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._open_blocks += 1
            self._class.apply = self._apply

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._open_blocks -= 1
            if not self._open_blocks:
                del self._class.apply
