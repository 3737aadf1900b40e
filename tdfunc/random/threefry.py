"""Threefry-2x32 with 20 rounds, the hash that turns a key and a counter into two random 32-bit words.

The rounds are written once, and run on three kinds of word. Traced code and accelerators use int32 tensors, which a
compiler fuses with what follows. Eager torch would spend 300 us on that many operations, so on a CPU they run on NumPy
arrays, or, for a few counters, on one long Python integer that holds them all side by side.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tdfunc.leaves.base import with_ndim
from tdfunc.random import _private as _torch
from tdfunc.transforms.context import is_tracing
from tdfunc.typing import Shape

Words = TypeVar("Words", int, Tensor, np.ndarray[Any, Any])

#: Keeps the low 32 bits of a wider integer.
WORD = 0xFFFFFFFF
_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
#: Up to this many counters, a Python integer is quicker than NumPy.
_FEW = 128
#: NumPy takes this many counters at a time, so that its arrays stay in the cache.
_BLOCK = 16384


def _rounds(
    key0: Words, key1: Words, counter: Words, rotate: Callable[[Words, int], Words], ones: int = 1
) -> tuple[Words, Words]:
    """The hash of the counter pair `(0, counter)`. `ones` is the number 1 in every word of an operand."""
    schedule = (key0, key1, key0 ^ key1 ^ (_PARITY * ones))
    first, second = key0, counter + key1
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = rotate(second, distance) ^ first
        first = first + schedule[group % 3]
        second = second + (schedule[(group + 1) % 3] + group * ones)
    return first, second


def _rotate_signed(x: Tensor, distance: int) -> Tensor:
    return (x << distance) | ((x >> (32 - distance)) & ((1 << distance) - 1))  # the mask drops copies of the sign bit


def _rotate_unsigned(x: np.ndarray[Any, Any], distance: int) -> np.ndarray[Any, Any]:
    rotated = x << distance
    rotated |= x >> (32 - distance)
    return rotated


def _hash_few(key: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    """One key. Each word has 64 bits of a Python integer, so that carries and shifts spill into the unused half."""
    shape, size = counters.shape, 8 * counters.numel()
    ones = int.from_bytes(b"\1\0\0\0\0\0\0\0" * counters.numel(), "little")
    mask, (key0, key1) = WORD * ones, key.tolist()

    def rotate(x: int, distance: int) -> int:
        x &= mask
        return (x << distance | x >> (32 - distance)) & mask

    packed = int.from_bytes(counters.numpy().astype("<i8").tobytes(), "little") & mask
    first, second = _rounds((key0 & WORD) * ones, (key1 & WORD) * ones, packed, rotate, ones)
    both = np.frombuffer(((first & mask) | (second & mask) << 32).to_bytes(size, "little"), "<i4")
    return torch.from_numpy(both[::2].copy().reshape(shape)), torch.from_numpy(both[1::2].copy().reshape(shape))


def _hash_with_numpy(key: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    if key.ndim == 1 and counters.numel() <= _FEW:
        return _hash_few(key, counters)
    words = key.numpy().astype(np.uint32)
    operands = [words[..., 0], words[..., 1], counters.numpy().view(np.uint32)]
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    operands = [x.reshape(1) if x.size == 1 else np.broadcast_to(x, shape).reshape(-1) for x in operands]
    first, second = np.empty(math.prod(shape), np.uint32), np.empty(math.prod(shape), np.uint32)
    for start in range(0, len(first), _BLOCK):
        block = slice(start, start + _BLOCK)
        key0, key1, counter = [x if x.size == 1 else x[block] for x in operands]
        first[block], second[block] = _rounds(key0, key1, counter, _rotate_unsigned)
    return torch.from_numpy(first.view(np.int32).reshape(shape)), torch.from_numpy(second.view(np.int32).reshape(shape))


def _hash_with_torch(key: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    words = key.to(torch.int32)
    return _rounds(words[..., 0], words[..., 1], counters, _rotate_signed)


def _hash_members(info: Any, in_dims: tuple[int | None, ...], key: Tensor, counters: Tensor) -> Any:
    """The vmap rule: the members' dim goes first, and the others broadcast as they did."""
    key, counters = [x[None] if d is None else x.movedim(d, 0) for x, d in zip((key, counters), in_dims, strict=True)]
    ndim = max(key.ndim - 1, counters.ndim)
    return torch.ops.tdfunc.threefry(with_ndim(key, ndim + 1, 1), with_ndim(counters, ndim, 1)), (0, 0)


_library = torch.library.Library("tdfunc", "FRAGMENT")
_library.define("threefry(Tensor key, Tensor counters) -> (Tensor, Tensor)")
_library.impl("threefry", _hash_with_numpy, "CPU")
torch.library.register_fake("tdfunc::threefry", _hash_with_torch, lib=_library)
torch.library.register_vmap("tdfunc::threefry", _hash_members, lib=_library)


def threefry(key: Tensor, counters: Tensor) -> tuple[Tensor, Tensor]:
    """Two int32 words for each of the int32 `counters`, against which the batch dims of the int64 `key` broadcast."""
    if torch.compiler.is_compiling() or is_tracing() or not key.is_cpu:
        return _hash_with_torch(key, counters)
    if _torch.is_plain_eager(key) and _torch.is_plain_eager(counters):
        return _hash_with_numpy(key, counters)
    return torch.ops.tdfunc.threefry(key, counters)


def word_pairs(key: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """Two int32 words for each element of `shape`, numbered in order. The batch dims of `key` come first."""
    if math.prod(shape) >= 2**31:
        raise ValueError(
            f"one key gives fewer than 2**31 numbers at once, not {list(shape)}. Split it, and draw parts."
        )
    counters = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device)
    if key.ndim > 1:
        key = with_ndim(key, key.ndim + len(shape), key.ndim - 1)
    return threefry(key, counters if len(shape) == 1 else counters.view(shape))


def unsigned(words: Tensor) -> Tensor:
    """int32 words as the numbers from 0 to 2**32 - 1 that their bits spell, in int64."""
    return words.long() & WORD


def joined(high: Tensor, low: Tensor) -> Tensor:
    """The 64 bits of two int32 words, in int64."""
    return (high.long() << 32) | unsigned(low)
