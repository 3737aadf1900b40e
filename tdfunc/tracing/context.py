"""What a thread is in the middle of, as far as `jit` and control flow must know."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tdfunc.tracing.idle_members import OnlySomeMembers
    from tdfunc.tracing.tracer import Tracer

V = TypeVar("V")

#: Each gives a setting of this thread that changes what functions compute, so that `jit` traces again when it changes.
SETTINGS: list[Callable[[], Hashable]] = []


@dataclasses.dataclass(eq=False)
class HiddenState:
    """A tensor that code reads and rebinds without being passed it, such as the key of `random.use`.

    While it is open, `jit`, loops, branches and `checkpoint` treat it as one more argument and result.
    """

    value: Tensor


class _Local(threading.local):
    def __init__(self) -> None:
        self.hidden: tuple[HiddenState, ...] = ()
        self.tracer: Tracer | None = None
        self.is_checkpointing = False
        #: The step of each running loop, outermost first. Inside `jit` it is a tensor.
        self.steps: tuple[int | Tensor, ...] = ()
        #: The level of each running `tdfunc.vmap`, and the number of its first member, which is 0 unless it is chunked.
        self.vmaps: tuple[tuple[int, int], ...] = ()
        #: The innermost branch or loop step that only some members take.
        self.only_some: OnlySomeMembers | None = None
        #: Whether a call is being run again, to find where it failed.
        self.is_diagnosing = False
        #: Whether `eval_shape` is running, so that no operation may be tried on real tensors.
        self.wants_only_shapes = False


current = _Local()


def is_tracing() -> bool:
    """Whether `jit` is recording this thread's operations, so that tensors have no values to read."""
    return current.tracer is not None


def is_recording() -> bool:
    """Whether `jit` or `torch.compile` is tracing this code."""
    return torch.compiler.is_compiling() or is_tracing()


def captured(x: Tensor) -> Tensor:
    """The tensor to use for `x`, which the code being traced may have closed over.

    torch's own functions ask this by themselves. Code that unwraps or wraps tensors for a transform must call it.
    """
    if torch.compiler.is_compiling():
        return x
    if current.only_some is not None:
        x = current.only_some.admit(x)
    return x if current.tracer is None else current.tracer.scope.capture(x)


def present_members() -> Tensor | None:
    """A boolean that is false for the members of a `vmap` that sit out the running code, or `None` if none can."""
    return None if current.only_some is None else current.only_some.is_present


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    """A block in which an attribute of `current` has this value."""
    outer = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, outer)


@contextlib.contextmanager
def opened(state: HiddenState) -> Iterator[None]:
    """A block in which transforms carry `state` along."""
    outer = current.hidden
    current.hidden = (*outer, state)
    try:
        yield
    finally:
        current.hidden = outer


def hidden_values() -> list[Tensor]:
    """The present value of each open `HiddenState`."""
    return [state.value for state in current.hidden]


def set_hidden_values(values: Sequence[Tensor]) -> None:
    """The inverse of `hidden_values`."""
    for state, value in zip(current.hidden, values, strict=True):
        state.value = value


def call_with_hidden(values: Sequence[Tensor], fn: Callable[..., V], *args: object) -> tuple[V, list[Tensor]]:
    """Call `fn` as a pure function of the hidden states: from these values, and giving those that it leaves."""
    before = hidden_values()
    set_hidden_values(values)
    try:
        return fn(*args), hidden_values()
    finally:
        set_hidden_values(before)
