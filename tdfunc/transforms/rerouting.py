"""Running code with stand-ins for some of torch's functions, in one thread, without patching torch."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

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
