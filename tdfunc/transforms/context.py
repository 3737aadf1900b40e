"""What a thread is in the middle of, as far as `jit` and control flow must know."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from torch import Tensor


@dataclasses.dataclass(eq=False)
class HiddenState:
    """A tensor that code reads and rebinds without being passed it, such as the key of `random.use`.

    While it is open, `jit`, loops, branches and `checkpoint` treat it as one more argument and result.
    """

    value: Tensor


class _Local(threading.local):
    def __init__(self) -> None:
        self.hidden: tuple[HiddenState, ...] = ()
        self.tracing = False


current = _Local()


def is_tracing() -> bool:
    """Whether `jit` is recording this thread's operations, so that tensors have no values to read."""
    return current.tracing


@contextlib.contextmanager
def opened(state: HiddenState) -> Iterator[None]:
    """A block in which transforms carry `state` along."""
    outer = current.hidden
    current.hidden = (*outer, state)
    try:
        yield
    finally:
        current.hidden = outer
