"""Threefry-2x32 with 20 rounds, the hash that turns a key and a counter into two random 32-bit words.

It is one operator, since its 130 steps would cost eager torch 300 us a call, and torch's compiler seconds for each use.
The rounds are written once, and run on four kinds of word:

- On a CPU, NumPy arrays, or for a few counters one long Python integer that holds them side by side.
- On other devices, int32 tensors.
- In the compiler, its symbols for one element, so that the hash is fused with what follows it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdfunc.leaves.base import with_ndim
from tdfunc.random import _private as _torch
from tdfunc.typing import Shape

#: Keeps the low 32 bits of a wider integer.
WORD = 0xFFFFFFFF
_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
#: Up to this many counters, a Python integer is quicker than NumPy.
_FEW = 256
#: NumPy takes this many counters at a time, so that its arrays stay in the cache.
_BLOCK = 32768


def _rounds(
    key0: Any, key1: Any, counter: Any, rotate: Callable[[Any, int], Any], constant: Callable[[int], Any] = int
) -> tuple[Any, Any]:
    """The hash of the counter pair `(0, counter)`. `constant` turns a Python number into an operand."""
    schedule = (key0, key1, key0 ^ key1 ^ constant(_PARITY))
    second = counter + key1
    first = key0 + (second ^ second)  # a new array of the full shape, to work on in place
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            first += second
            second = rotate(second, distance)
            second ^= first
        first += schedule[group % 3]
        second += schedule[(group + 1) % 3] + constant(group)
    return first, second


@functools.lru_cache(maxsize=_FEW)
def _side_by_side(count: int) -> tuple[int, int]:
    """Python integers with 64 bits for each of `count` words: one that has all ones, and one that counts up."""
    return sum([1 << 64 * i for i in range(count)]), sum([i << 64 * i for i in range(count)])


def _hash_few(key: Tensor, count: int, wide: bool) -> NDArray[Any]:
    """One key, and the counters below `count`. Carries and shifts spill into the unused half of each word's 64 bits."""
    (ones, counters), (key0, key1) = _side_by_side(count), key.tolist()
    mask = WORD * ones

    def rotate(x: int, distance: int) -> int:
        x &= mask
        return (x << distance | x >> (32 - distance)) & mask

    first, second = _rounds((key0 & WORD) * ones, (key1 & WORD) * ones, counters, rotate, ones.__mul__)
    bits = (first & mask) << 32 | second & mask if wide else first ^ second
    return np.frombuffer(bits.to_bytes(8 * count, "little"), "<i8").astype(np.int64 if wide else np.int32)


def _rotate_array(x: NDArray[np.uint32], distance: int) -> NDArray[np.uint32]:
    wrapped = x >> (32 - distance)
    x <<= distance
    x |= wrapped
    return x


def _hash_with_numpy(key: Tensor, counters: Tensor, wide: bool) -> Tensor:
    words = key.numpy().astype(np.uint32)
    operands = [words[..., 0], words[..., 1], counters.numpy().view(np.uint32)]
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    operands = [x.reshape(1) if x.size == 1 else np.broadcast_to(x, shape).reshape(-1) for x in operands]
    bits = np.empty(math.prod(shape), np.int64 if wide else np.int32)
    for start in range(0, len(bits), _BLOCK):
        block = slice(start, start + _BLOCK)
        key0, key1, counter = [x if x.size == 1 else x[block] for x in operands]
        first, second = _rounds(key0, key1, counter, _rotate_array)
        bits[block] = first.astype(np.int64) << 32 | second if wide else (first ^ second).view(np.int32)
    return torch.from_numpy(bits.reshape(shape))


def _hash_with_torch(key: Tensor, counters: Tensor, wide: bool) -> Tensor:
    def rotate(x: Tensor, distance: int) -> Tensor:
        return (x << distance) | ((x >> (32 - distance)) & (2**distance - 1))  # the mask drops copies of the sign bit

    first, second = _rounds(*key.to(torch.int32).unbind(-1), counters, rotate)
    return (first.long() << 32 | unsigned(second) if wide else first ^ second).contiguous()


def _hash_in_compiler(ops: Any, wide: bool, key0: Any, key1: Any, counter: Any) -> Any:
    def constant(number: int) -> Any:
        return ops.constant(number, torch.int32)

    def rotate(x: Any, distance: int) -> Any:
        wrapped = ops.bitwise_right_shift(x, constant(32 - distance)) & constant(2**distance - 1)
        return (x << constant(distance)) ^ wrapped

    first, second = _rounds(key0, key1, counter, rotate, constant)
    if not wide:
        return first ^ second
    high, low = ops.to_dtype(first, torch.int64), ops.to_dtype(second, torch.int64)
    return high << ops.constant(32, torch.int64) | low & ops.constant(WORD, torch.int64)


def _lower(lowering: Any, key: Any, counters: Any, wide: bool) -> Any:
    """Tells torch's compiler how to compute one element of the result."""
    words = lowering.unbind(lowering.to_dtype(key, torch.int32), -1)
    element = functools.partial(_hash_in_compiler, lowering.ops, wide)
    pointwise = lowering.make_pointwise(element, override_return_dtype=torch.int64 if wide else torch.int32)
    bits = pointwise(*lowering.broadcast_tensors(*words, counters))
    bits.realize()  # or each reader would compute it again
    return bits


def _trace(key: Tensor, counters: Tensor, wide: bool) -> Tensor:
    _torch.teach_inductor(torch.ops.tdfunc.threefry.default, _lower)
    shape = torch.broadcast_shapes(key.shape[:-1], counters.shape)
    return key.new_empty(shape, dtype=torch.int64 if wide else torch.int32)


def _hash_members(info: Any, in_dims: tuple[int | None, ...], key: Tensor, counters: Tensor, wide: bool) -> Any:
    """The vmap rule: the members' dim goes first, and the others broadcast as they did."""
    key, counters = [x[None] if d is None else x.movedim(d, 0) for x, d in zip((key, counters), in_dims, strict=False)]
    ndim = max(key.ndim - 1, counters.ndim)
    return threefry(with_ndim(key, ndim + 1, 1), with_ndim(counters, ndim, 1), wide), 0


_library = torch.library.Library("tdfunc", "FRAGMENT")
_library.define("threefry(Tensor key, Tensor counters, bool wide) -> Tensor")
_library.impl("threefry", _hash_with_numpy, "CPU")
_library.impl("threefry", _hash_with_torch, "CompositeExplicitAutograd")
torch.library.register_fake("tdfunc::threefry", _trace, lib=_library)
torch.library.register_vmap("tdfunc::threefry", _hash_members, lib=_library)


def threefry(key: Tensor, counters: Tensor, wide: bool) -> Tensor:
    """Random bits for each of the int32 `counters`, against which the batch dims of the int64 `key` broadcast.

    They are both words of the hash in an int64 if `wide`, or else their exclusive or in an int32.
    """
    return torch.ops.tdfunc.threefry.default(key, counters, wide)


def random_bits(key: Tensor, shape: Shape, wide: bool = False) -> Tensor:
    """`threefry` for each element of `shape`, numbered in order. The batch dims of `key` come first."""
    count = math.prod(shape)
    if key.ndim == 1 and key.is_cpu and not torch.compiler.is_compiling() and _torch.is_plain_eager(key):
        if count <= _FEW:
            return torch.from_numpy(_hash_few(key, count, wide).reshape(shape))
    if count >= 2**31:
        raise ValueError(
            f"one key gives fewer than 2**31 numbers at once, not {list(shape)}. Split it, and draw parts."
        )
    counters = torch.arange(count, dtype=torch.int32, device=key.device).view(shape)
    return threefry(key if key.ndim == 1 else with_ndim(key, key.ndim + len(shape), key.ndim - 1), counters, wide)


def unsigned(words: Tensor) -> Tensor:
    """The low 32 bits of each integer, as a number from 0 to 2**32 - 1 in int64."""
    return words.long() & WORD
