"""Making keys from seeds and from other keys, one at a time or as a stream."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.random.arguments import ShapeLike, as_int64, as_key, as_shape, require
from tdfunc.random.threefry import WORD, few_bits, random_bits, threefry
from tdfunc.tracing.context import HiddenState
from tdfunc.typing import Device

# Making keys from seeds and from other keys.

_WORD_SHIFTS = np.array([32, 0])


def _as_keys(bits: Tensor) -> Tensor:
    return torch.stack([bits >> 32, bits], -1) & WORD


def key(seed: int | Tensor, *, device: Device | None = None) -> Tensor:
    """The key for a seed.

    >>> tdfunc.random.key(42)
    tensor([ 0, 42])

    Args:
        seed: An integer of up to 64 bits. A tensor of seeds gives a key for each.
        device: Where to put the key. Numbers are drawn on their key's device, and are the same on all devices.

    Returns:
        An int64 tensor whose last dim is 2.
    """
    seeds = as_int64(seed, "a seed", device)
    # JAX reads a small negative seed as 32 bits, so its high word is zero.
    high = torch.where((seeds < 0) & (seeds >= -(2**31)), 0, (seeds >> 32) & WORD)
    return torch.stack([high, seeds & WORD], -1)


def split(key: Tensor, num: ShapeLike = 2) -> Tensor:
    """New keys, whose draws are independent of each other. Do not use `key` itself again.

    >>> key, subkey = tdfunc.random.split(tdfunc.random.key(0))
    >>> subkey
    tensor([ 928981903, 3453687069])

    Args:
        key: A key, or a batch of keys, each of which is split.
        num: How many keys to make, or their batch shape. The first keys are the same for any number.

    Returns:
        Keys, in a tensor with the batch dims of `key`, then `num`, and a last dim of 2.
    """
    key, shape = as_key(key), as_shape(num, "num")
    if (bits := few_bits(key, shape, wide=True)) is not None:
        return torch.from_numpy((bits[:, None] >> _WORD_SHIFTS & WORD).reshape(*shape, 2))
    return _as_keys(random_bits(key, shape, wide=True))


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """A new key made from a key and a number, such as a step or a member's index. It is `split(key, n)[data]`.

    >>> tdfunc.random.fold_in(tdfunc.random.key(0), 1)
    tensor([ 928981903, 3453687069])

    Args:
        key: A key, or a batch of keys.
        data: An integer of up to 32 bits, or a tensor of them that broadcasts against the batch of keys.

    Returns:
        A key for each pair of a key and a number.
    """
    key = as_key(key)
    counters = as_int64(data, "data", key.device)
    checked = counters if isinstance(data, Tensor) else int(data)
    require((checked >= -(2**31)) & (checked < 2**32), "data must fit in 32 bits. Fold in its halves one by one.")
    if any([n != m and 1 not in (n, m) for n, m in zip(key.shape[-2::-1], counters.shape[::-1], strict=False)]):
        raise ValueError(
            f"data of shape {list(counters.shape)} does not broadcast against {list(key.shape[:-1])} keys."
        )
    return _as_keys(threefry(key, counters.to(torch.int32), wide=True))


# What a `use` block keeps from one draw to the next.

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
