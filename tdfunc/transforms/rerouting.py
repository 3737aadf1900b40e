"""Running code with stand-ins for some of torch's functions."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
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


_lock = threading.Lock()
#: How many blocks of `rerouted_under_transforms` are open for each class, in all threads.
_open_blocks: collections.Counter[type] = collections.Counter()


@contextlib.contextmanager
def rerouted_under_transforms(function_class: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """A block in which an `autograd.Function` that lacks rules for transforms calls `stand_in` under them.

    Such a function raises before any mode is asked. So while a block is open, its class has another `apply`, which is
    torch's own outside transforms.
    """

    def apply(cls: Any, *args: Any) -> Any:
        return stand_in(*args) if _torch.is_transformed() else super(function_class, cls).apply(*args)

    with _lock:
        _open_blocks[function_class] += 1
        function_class.apply = classmethod(apply)
    try:
        yield
    finally:
        with _lock:
            _open_blocks[function_class] -= 1
            if not _open_blocks[function_class]:
                del function_class.apply
