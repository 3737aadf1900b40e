"""What a `use` block keeps from one draw to the next."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.random.keys import split
from tdfunc.transforms.context import HiddenState

_UNMAPPED = (
    "inside vmap, random.use cannot fill a tensor in place that all members share. Draw a new tensor, as torch.rand "
    "and dropout with inplace=False do, or fill one that torch.empty made inside the block."
)


def _vmap_depth() -> int:
    return sum([name == "Vmap" for _, name, _ in _torch.running_transforms()])


class KeyStream(HiddenState):
    """The key of a `use` block. Each draw splits it, takes the second half, and leaves the first for the next draw.

    Attributes:
        newest: The last result of a function of torch, if it is still alive and shares its memory with no other.
        unwritten: The tensor that the last in-place draw could not write into, if it is still alive.
    """

    def __init__(self, key: Tensor, use: Callable[[Tensor], AbstractContextManager[None]]) -> None:
        super().__init__(key)
        self._use = use
        self.newest: Callable[[], Tensor | None] | None = None
        self.unwritten: Callable[[], Tensor | None] | None = None
        self._vmap_depth = _vmap_depth()
        self._checkpoints = weakref.WeakSet([holder for holder, _ in _torch.running_checkpoints()])

    def next_key(self, device: torch.device) -> Tensor:
        """The key for one draw."""
        if _vmap_depth() > self._vmap_depth:
            raise RuntimeError(
                "a draw inside vmap cannot follow a random.use that was opened outside it. Give each member a key from "
                "random.split, and open random.use inside the mapped function."
            )
        for holder, name in _torch.running_checkpoints():
            if holder not in self._checkpoints:
                self._checkpoints.add(holder)
                setattr(holder, name, self._repeating(getattr(holder, name), self.value))
        self.value, key = split(self.value).unbind(-2)
        return key.to(device)

    def _repeating(self, fn: Callable[..., Any], key: Tensor) -> Callable[..., Any]:
        """`fn`, drawing from `key` each time. torch's checkpoint restores only the global generator to run it again."""

        def run(*args: Any) -> Any:
            with self._use(key):
                return fn(*args)

        return run

    def note_result(self, result: object, args: Sequence[object]) -> None:
        """Keep `newest` up to date after a function of torch has run."""
        given = [x for x in args if isinstance(x, Tensor)]
        if isinstance(result, (torch.Size, int, torch.dtype, torch.device)) or any([result is x for x in given]):
            return
        is_new = isinstance(result, Tensor) and not any([_torch.shares_memory(result, x) for x in given])
        self.newest = weakref.ref(result) if is_new and isinstance(result, Tensor) else None

    def write(self, target: Tensor, drawn: Tensor) -> Tensor:
        """Finish an in-place draw.

        Under vmap, a tensor that the members share cannot hold their draws. If it is only a temporary, as in
        `torch.zeros(3).normal_()`, nobody can tell that a new tensor is returned instead.
        """
        try:
            return target.copy_(drawn)
        except RuntimeError as error:
            if "vmap" not in str(error):
                raise
        if self.newest is None or self.newest() is not target:
            raise RuntimeError(_UNMAPPED)
        self.unwritten = weakref.ref(target)
        return drawn.to(target.dtype)

    def check_writes(self) -> None:
        """Raise if the tensor that `write` took for a temporary is still in use."""
        unwritten, self.unwritten = self.unwritten, None
        if unwritten is not None and unwritten() is not None:
            raise RuntimeError(_UNMAPPED)
