"""Finding the member and the step in which a graph failed, by running the call again with checks that say so.

A compiled program knows only the line of a bad index. Checks that know more would slow every run down, so they are
traced only after a failure.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc.graph.operations import FAILED_CHECK, invalid_values
from tdfunc.graph.steps import map_arguments, tensors_among
from tdfunc.tracing import context
from tdfunc.tracing.effects import Place, for_each_member, require
from tdfunc.tracing.idle_members import can_fail


class _BeforeFailures(_torch.TorchDispatchMode):
    """Works out, below `vmap`, whether the operations of one call will fail."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "aten":
            found = invalid_values(op, _torch.named_arguments(op, args, kwargs or {}))
            self.failures += [each.is_invalid.any() for each in found]
        return op(*args, **(kwargs or {}))


def _try_alone(func: Any, arguments: Any) -> Callable[[Place, list[Tensor]], None]:
    def visit(place: Place, own: list[Tensor]) -> None:
        values = iter(own)
        args, kwargs = map_arguments(lambda _: next(values), Tensor, arguments)
        try:
            func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            is_index = isinstance(error, IndexError) or "index" in str(error) or "out of bounds" in str(error)
            raise (IndexError if is_index else RuntimeError)(f"{error}, inside tdfunc.jit, {place}") from None

    return visit


class _Diagnosis(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, context.current.tracer
        if func is _torch.is_all_true:
            require(args[0], ValueError, f"{FAILED_CHECK}.")
        if tracer is None or not can_fail(func):
            return func(*args, **kwargs)
        # A trial on copies tells when it will fail. Its steps are unused, so they are dropped. Only then does Python
        # run, to call the function for each member in turn.
        copies = map_arguments(lambda x: x.detach().clone(), Tensor, (args, kwargs))
        with _BeforeFailures() as trial:
            func(*copies[0], **copies[1])
        if trial.failures:
            will_fail = torch.stack(trial.failures).any()
            for_each_member("failure", _try_alone(func, (args, kwargs)), list(tensors_among([args, kwargs])), will_fail)
        return func(*args, **kwargs)


@contextlib.contextmanager
def diagnosing() -> Iterator[None]:
    """A block inside a trace, whose graph says where it fails, and calls no callback."""
    with context.setting("is_diagnosing", True), _Diagnosis():
        yield
