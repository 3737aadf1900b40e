"""Letting a module that uses `torch.utils.checkpoint` run under transforms, by keeping its activations after all.

torch would run the checkpointed part again during the backward pass, when the transform that its tensors belong to has
ended. Without the second run, results are the same, and only the saving of memory is lost.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tdfunc import _torch
from tdfunc.random import _private


def _apply(cls: Any, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    if _torch.is_transformed():  # where torch's own method only raises
        return function(*args)
    return super(cls, cls).apply(function, preserve_rng_state, *args)


class _ReentrantCheckpoints:
    """While any thread is in this block, the reentrant kind of checkpoint works under transforms.

    That kind is an `autograd.Function` of the old style, which refuses transforms before any mode or hook is asked. So
    its class has another `apply` for that time, which does the same as torch's wherever torch's works.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextlib.contextmanager
    def allowed(self, function_class: Any) -> Iterator[None]:
        with self._lock:
            self._users += 1
            function_class.apply = classmethod(_apply)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    del function_class.apply


_reentrant = _ReentrantCheckpoints()


def run_without_checkpoints(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` such that the checkpoints and other saved-tensor hooks that it opens do nothing."""
    module = sys.modules.get("torch.utils.checkpoint")
    with _private.ignoring_new_saved_tensors_hooks():
        with _reentrant.allowed(module.CheckpointFunction) if module else contextlib.nullcontext():
            return fn(*args, **kwargs)
