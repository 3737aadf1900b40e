"""Threefry-2x32 with 20 rounds, the hash that turns a key and a counter into two random 32-bit words.

It is one operator, since its 130 steps would cost eager torch 300 us a call, and torch.compile seconds for each use.
The rounds are written once, and run on several kinds of word:

- On a CPU, NumPy arrays, or for a few counters one long Python integer that holds them side by side.
- On other devices, int32 tensors.
- Symbols for one element, which give C++ for `jit` and for large draws (see `native.py`), or code for torch.compile.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdfunc import _torch
from tdfunc.leaves.entry import with_ndim
from tdfunc.random import native
from tdfunc.tracing.context import is_recording
from tdfunc.typing import Shape

#: Keeps the low 32 bits of a wider integer.
WORD = 0xFFFFFFFF
_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
#: Up to this many counters, a Python integer is quicker than NumPy.
_FEW = 256
#: From this many numbers on, an eager draw is worth compiling the hash, once for each machine.
_MANY = 1 << 15
#: NumPy takes this many counters at a time, so that its arrays stay in the cache.
_BLOCK = 65536


def rounds(
    key0: Any, key1: Any, counter: Any, *, rotate: Callable[[Any, int], Any], constant: Callable[[int], Any] = int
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


def _hash_few(key: Tensor, count: int, wide: bool) -> NDArray[np.int64]:
    """One key, and the counters below `count`. Carries and shifts spill into the unused half of each word's 64 bits."""
    (ones, counters), (key0, key1) = _side_by_side(count), key.tolist()
    mask = WORD * ones

    def rotate(x: int, distance: int) -> int:
        x &= mask
        return (x << distance | x >> (32 - distance)) & mask

    first, second = rounds((key0 & WORD) * ones, (key1 & WORD) * ones, counters, rotate=rotate, constant=ones.__mul__)
    bits = (first & mask) << 32 | second & mask if wide else (first ^ second) & mask
    return np.frombuffer(bits.to_bytes(8 * count, "little"), "<i8")


def _rotate_array(x: NDArray[np.uint32], distance: int) -> NDArray[np.uint32]:
    wrapped = x >> (32 - distance)
    x <<= distance
    x |= wrapped
    return x


def _hash_with_numpy(wide: bool, key0: Tensor, key1: Tensor, counters: Tensor) -> Tensor:
    operands = [key0.numpy().astype(np.uint32), key1.numpy().astype(np.uint32), counters.numpy().view(np.uint32)]
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    operands = [x.reshape(1) if x.size == 1 else np.broadcast_to(x, shape).reshape(-1) for x in operands]
    bits = np.empty(math.prod(shape), np.int64 if wide else np.int32)
    for start in range(0, len(bits), _BLOCK):
        block = slice(start, start + _BLOCK)
        first, second = rounds(*[x if x.size == 1 else x[block] for x in operands], rotate=_rotate_array)
        bits[block] = first.astype(np.int64) << 32 | second if wide else (first ^ second).view(np.int32)
    return torch.from_numpy(bits.reshape(shape))


def _hash_with_torch(wide: bool, key0: Tensor, key1: Tensor, counters: Tensor) -> Tensor:
    def rotate(x: Tensor, distance: int) -> Tensor:
        return (x << distance) | ((x >> (32 - distance)) & (2**distance - 1))  # the mask drops copies of the sign bit

    first, second = rounds(key0.int(), key1.int(), counters, rotate=rotate)
    return (first.long() << 32 | unsigned(second) if wide else first ^ second).contiguous()


def _hash_in_inductor(wide: bool, ops: Any, key0: Any, key1: Any, counter: Any) -> Any:
    def constant(number: int) -> Any:
        return ops.constant(number, torch.int32)

    def rotate(x: Any, distance: int) -> Any:
        wrapped = ops.bitwise_right_shift(x, constant(32 - distance)) & constant(2**distance - 1)
        return (x << constant(distance)) ^ wrapped

    first, second = rounds(
        ops.to_dtype(key0, torch.int32), ops.to_dtype(key1, torch.int32), counter, rotate=rotate, constant=constant
    )
    if not wide:
        return first ^ second
    high, low = ops.to_dtype(first, torch.int64), ops.to_dtype(second, torch.int64)
    return high << ops.constant(32, torch.int64) | low & ops.constant(WORD, torch.int64)


def _trace(wide: bool, key0: Tensor, key1: Tensor, counters: Tensor) -> Tensor:
    dtype = torch.int64 if wide else torch.int32
    _torch.teach_inductor(OPERATORS[wide], functools.partial(_hash_in_inductor, wide), dtype)
    return key0.new_empty(torch.broadcast_shapes(key0.shape, key1.shape, counters.shape), dtype=dtype)


def _hash_members(wide: bool, info: Any, in_dims: tuple[int | None, ...], *operands: Tensor) -> tuple[Tensor, int]:
    """The vmap rule: the members' dim goes first, and the others broadcast as they did."""
    moved = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, in_dims, strict=True)]
    ndim = max([x.ndim for x in moved])
    return OPERATORS[wide](*[with_ndim(x, ndim, 1) for x in moved]), 0


def _define(name: str, wide: bool) -> Any:
    _library.define(f"{name}(Tensor key0, Tensor key1, Tensor counters) -> Tensor", tags=[torch.Tag.pointwise])
    _library.impl(name, functools.partial(_hash_with_numpy, wide), "CPU")
    _library.impl(name, functools.partial(_hash_with_torch, wide), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tdfunc::{name}", functools.partial(_trace, wide), lib=_library)
    torch.library.register_vmap(f"tdfunc::{name}", functools.partial(_hash_members, wide), lib=_library)
    native.register(rounds, operator := getattr(torch.ops.tdfunc, name).default, wide)
    return operator


_library = torch.library.Library("tdfunc", "FRAGMENT")
#: The pointwise operators, by whether their result is wide.
OPERATORS = {False: _define("threefry32", False), True: _define("threefry64", True)}


def threefry(key: Tensor, counters: Tensor, wide: bool) -> Tensor:
    """Random bits for each of the int32 `counters`, against which the batch dims of the int64 `key` broadcast.

    They are both words of the hash in an int64 if `wide`, or else their exclusive or in an int32.
    """
    return OPERATORS[wide](*key.unbind(-1), counters)


def _is_eager(key: Tensor) -> bool:
    """Whether a key is plain memory of the CPU, and nothing has to see the operations on it."""
    if is_recording() or _torch.is_intercepted() or type(key) is not Tensor:
        return False
    return key.is_cpu and torch.func.debug_unwrap(key) is key


def random_bits(key: Tensor, shape: Shape, wide: bool = False) -> Tensor:
    """`threefry` for each element of `shape`, numbered in order. The batch dims of `key` come first."""
    if math.prod(shape) >= 2**31:
        raise ValueError(
            f"one key gives fewer than 2**31 numbers at once, not {list(shape)}. Split it, and draw parts."
        )
    if _is_eager(key) and key.dtype == torch.int64 and math.prod(shape) * key.numel() >= 2 * _MANY:
        if (bits := native.many_bits(rounds, key, math.prod(shape), wide)) is not None:
            return bits.view((*key.shape[:-1], *shape))
    counters = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device).view(shape)
    return threefry(key if key.ndim == 1 else with_ndim(key, key.ndim + len(shape), key.ndim - 1), counters, wide)


def few_bits(key: Tensor, shape: Shape, wide: bool) -> NDArray[np.int64] | None:
    """`random_bits` as a flat array, for a small eager draw with one key on the CPU, or else `None`.

    Each of torch's operations would cost such a draw as much as the hash does, so its caller goes on with NumPy.
    """
    if not _is_eager(key) or key.ndim > 1 or math.prod(shape) > _FEW:
        return None
    return _hash_few(key, math.prod(shape), wide)


def unsigned(words: Tensor) -> Tensor:
    """The low 32 bits of each integer, as a number from 0 to 2**32 - 1 in int64."""
    return words.long() & WORD
